"""What a restarted fleet says that it has taken over."""

from orchestrator.resumed import resumed_notes


def test_a_policy_that_was_left_paused_is_named(fleet, models):
    client = fleet.client
    client.update_weights(models[1], "first", policy="resting")
    try:
        for name, called in (("resting", "policy resting"), ("default", "default policy")):
            client.pause(policy=name)
            notes = [note for note in resumed_notes(client.fleet.state()) if "paused" in note]
            client.resume(policy=name)
            assert notes == [f"The {called} was left paused, and still is."]
    finally:
        client.drop_policy("resting")
