"""The HTTP routes that change the cluster."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from baton.config.schema import Role
from baton.router.api.fields import Fields
from baton.router.generation import Backend

_ROLE, _DRAIN, _FLUSH = "/v1/cluster/workers/{worker}/role", "/v1/cluster/workers/{worker}/drain", "/v1/cache/flush"
ADMIN_ROUTES = (_ROLE, _DRAIN, _FLUSH)
# A flush deletes everything, which whoever sends one of these does not intend.
_NARROWING = dict.fromkeys(("cache_salt", "prompt", "tier", "tiers", "worker", "workers"))


def admin_routes(backend: Backend, read: Callable[[web.Request], Awaitable[Fields]]) -> list[web.RouteDef]:
    async def set_role(request: web.Request) -> web.Response:
        fields = await read(request)
        role = fields.require("role", Role)
        fields.finish()
        return web.json_response({"workers": await backend.admin.set_role(request.match_info["worker"], role)})

    async def drain(request: web.Request) -> web.Response:
        return web.json_response({"workers": await backend.admin.drain(request.match_info["worker"])})

    async def flush(request: web.Request) -> web.Response:
        if request.body_exists:
            (await read(request)).finish(_NARROWING)
        return web.json_response({"workers": await backend.admin.flush()})

    return [web.post(_ROLE, set_role), web.post(_DRAIN, drain), web.post(_FLUSH, flush)]
