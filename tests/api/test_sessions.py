"""The header X-Session-ID."""

import hashlib

import pytest

from tests.api.test_peer_fields import BODIES, COMPLETIONS


def remembered(fleet, session):
    return fleet.redis.hget("regatta:sessions", hashlib.sha256(session.encode()).hexdigest()[:32])


@pytest.mark.parametrize("route", BODIES)
def test_every_generation_route_notes_the_worker_of_a_session(fleet, http, route):
    session = f"episode 7 at {route}"
    assert http.post(route, json=BODIES[route], headers={"X-Session-ID": session}).status_code == 200
    assert remembered(fleet, session) == fleet.await_workers(1)[0]["id"]


@pytest.mark.parametrize(("header", "noted"), [(b"", 0), (b"x" * 5000, 1), (b"a\tb", 1), ("\N{SNOWMAN}".encode(), 1)])
def test_no_session_id_is_refused_or_changes_a_reply(fleet, http, header, noted):
    before = fleet.redis.hlen("regatta:sessions")
    replies = [http.post(COMPLETIONS, json=BODIES[COMPLETIONS], headers=one) for one in ({}, {"X-Session-ID": header})]
    plain, in_session = (reply.json()["choices"][0]["logprobs"] for reply in replies)
    assert plain == in_session
    assert fleet.redis.hlen("regatta:sessions") == before + noted


def test_a_session_id_in_the_body_is_hashed_beyond_its_length(fleet, http):
    session = "s" * 201
    assert http.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"session_id": session}).status_code == 200
    assert remembered(fleet, hashlib.sha256(session.encode()).hexdigest()) and not remembered(fleet, session)
