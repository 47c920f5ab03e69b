from tests.checks import PROMPT


def test_a_reader_does_not_wait_for_the_archivers_next_pass(stack):
    stack.start(coordinator={"module": "tests.coordinator.archive_feed.idle_archiver"}).start_api()
    for _ in range(2):
        result = stack.client.generate(PROMPT, max_tokens=1)
        assert stack.client.read_rollout(result)["id"] == result["id"]
