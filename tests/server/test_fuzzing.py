"""Generated requests, valid and not. Set SAAGE_FUZZ_EXAMPLES for a longer campaign."""

import os

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from support.marks import slow

EXAMPLES = int(os.environ.get("SAAGE_FUZZ_EXAMPLES", 4))


@slow
@pytest.mark.timeout(max(20 * EXAMPLES, 180))
def test_no_request_gets_a_500(served):
    job = served.launch("greet")
    served.until(job, "completed")
    schema = schemathesis.openapi.from_dict(served.get("/api/openapi.json"))
    operations = [found.ok() for found in schema.get_all_operations()]
    statuses = set()

    def check(operation, mode):
        @settings(max_examples=EXAMPLES)
        @given(operation.as_strategy(generation_mode=mode), st.booleans())
        def send(case, is_invented):
            # Made-up names get no further than a 404. `greet` only prints its knobs.
            if not is_invented and "job_id" in (case.path_parameters or {}):
                case.path_parameters["job_id"] = job
            if not is_invented and isinstance(case.body, dict) and "flow" in case.body:
                case.body["flow"] = "greet"
            headers = {"Authorization": f"Bearer {served.token}"}
            answer = case.call(base_url=served.url, headers=headers, timeout=60)
            statuses.add(answer.status_code)
            assert answer.status_code != 500, served.output

        send()

    for operation in operations:
        takes_input = operation.body or operation.query
        for mode in GenerationMode if takes_input else [GenerationMode.POSITIVE]:
            check(operation, mode)
    assert {200, 404, 422} <= statuses


@pytest.mark.parametrize(
    "body",
    [
        r'{"flow": "\ud800"}',
        r'{"flow": "greet", "overrides": {"\ud800": 1}}',
        r'{"flow": "greet", "overrides": {"name": "\ud800\u0000", "times": NaN, "extra": 1e999}}',
        r'{"flow": "greet", "model": "\ud800"}',
        '{"flow": "greet", "overrides": {"times": 1%s}}' % ("0" * 400),
        '{"flow": "greet", "overrides": {"extra": %s}}' % ("[" * 900 + "]" * 900),
        '{"flow": "greet", "budget": {"usd": NaN, "tokens": 1e999}}',
        "[" * 100_000,
    ],
    ids=range(8),
)
def test_odd_json_is_refused_or_runs(served, body):
    answer = served.client.post(
        "/api/jobs", content=body, headers={"Content-Type": "application/json"}
    )
    assert answer.status_code in (201, 400, 404, 422), served.output
    if answer.status_code == 201:
        job = answer.json()["job_id"]
        assert served.events(f"/api/jobs/{job}/logs")[-1].data["status"] in ("completed", "failed")
        for address in (f"/api/jobs/{job}", f"/jobs/{job}?tab=details", f"/jobs/{job}?step=say"):
            assert served.client.get(address).status_code == 200, served.output
