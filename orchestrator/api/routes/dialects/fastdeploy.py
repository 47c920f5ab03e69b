"""FastDeploy's older routes. Its `/v1` control routes are Regatta's own."""

from fastapi import Request, Response

from orchestrator.api.http.bodies import Fields
from orchestrator.api.http.context import Context
from orchestrator.api.http.replies import reply, router_with_errors
from orchestrator.api.routes import control, health
from orchestrator.api.routes.dialects.steps import read_fleet_wide, run_steps
from orchestrator.protocol import operations

router = router_with_errors(control.failure)
for _method in ("GET", "POST"):
    router.add_api_route("/ping", health.health, methods=[_method])


@router.get("/clear_load_weight")
async def clear_load_weight(request: Request, services: Context) -> Response:
    await read_fleet_wide(request, services, Fields)
    result = await run_steps(request, services, (operations.PAUSE, {"mode": "abort"}), (operations.SLEEP, {}))
    return reply(control.success(result))


@router.get("/update_model_weight")
async def update_model_weight(request: Request, services: Context) -> Response:
    """Load the newest published version again, and resume. The result names that version."""
    await read_fleet_wide(request, services, Fields)
    return reply(control.success(await run_steps(request, services, (operations.WAKEUP, {}), (operations.RESUME, {}))))
