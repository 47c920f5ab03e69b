"""FastDeploy's older routes. Its `/v1` control routes are Regatta's own."""

from fastapi import Response

from orchestrator.api.http.replies import reply, router_with_errors
from orchestrator.api.routes import control, health
from orchestrator.api.routes.dialects.steps import Control, FleetWide
from orchestrator.protocol import operations

router = router_with_errors(control.failure)
for _method in ("GET", "POST"):
    router.add_api_route("/ping", health.health, methods=[_method])


@router.get("/clear_load_weight")
async def clear_load_weight(call: Control[FleetWide]) -> Response:
    """Pause, which aborts every rollout, and sleep."""
    return reply(control.success(await call.run_steps((operations.PAUSE, {"mode": "abort"}), (operations.SLEEP, {}))))


@router.get("/update_model_weight")
async def update_model_weight(call: Control[FleetWide]) -> Response:
    """Wake up on the version that was published last, and resume."""
    return reply(control.success(await call.run_steps((operations.WAKEUP, {}), (operations.RESUME, {}))))
