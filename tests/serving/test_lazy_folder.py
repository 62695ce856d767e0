"""`opstage serve --lazy --weight-limit`."""

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import opstage
from tests.actors.sleep.tenants import MATRIX, Valve, X, matrix, room_for, tenant
from tests.serving.servers import client_of, command, request
from tests.support import one_op

pytestmark = pytest.mark.trio_only


def test_tenants_take_turns_beside_a_model_whose_file_keeps_it_awake(tmp_path):
    def figures(name):
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {s.labels.get("model"): s.value for s in samples if s.name == f"opstage_{name}"}

    for number in range(4):
        (tmp_path / f"t{number}.onnx").write_bytes(tenant(number))
    (tmp_path / "t3.toml").write_text("lazy = false")
    with command(tmp_path, "--lazy", "--weight-limit", str(room_for(2))) as (_, client):
        assert client.get("/v2/health/ready").status_code == 200
        assert figures("model_resident") == {"t0": 0, "t1": 0, "t2": 0, "t3": 1}
        for number in 0, 1, 0:
            body = request(X[0].tolist(), list(X.shape), name="x0")
            (y,) = client.post(f"/v2/models/t{number}/infer", json=body).json()["outputs"]
            np.testing.assert_allclose(y["data"], X[0] @ matrix(number), atol=1e-4)
        assert figures("model_resident") == {"t0": 1, "t1": 0, "t2": 0, "t3": 1}
        assert figures("wake_seconds_count") == {"t0": 2, "t1": 1}
        assert figures("sleeps_total") == {"t0": 1, "t1": 1}
        assert figures("resident_bytes")[None] // MATRIX == 2


async def test_a_failed_waking_is_the_servers_fault():
    valve = Valve()
    async with opstage.open_runtime() as runtime, client_of(opstage.asgi_app(runtime)) as client:
        await runtime.load(one_op("Valve"), name="m", ops=[valve.op], lazy=True)
        valve.failure, body = ValueError("no table"), request(name=runtime["m"].inputs[0].name)
        response = await client.post("/v2/models/m/infer", json=body)
    assert response.status_code == 500 and "no table" in response.json()["error"]
