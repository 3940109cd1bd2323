"""The `GET` routes, in which the server tells of itself and its models."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec.json import encode
from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.datastructures import QueryParams

from callboard.protocols.dialects import server_info
from callboard.protocols.errors import OverloadedError, UnavailableError

from ..serving.models import Model, Service


class Query(NamedTuple):
    route: str
    parameters: QueryParams
    has_key: bool


Report = Callable[[Query], bytes]


class Reports:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())
        self.by_route: dict[str, Report] = {
            "health": self._health,
            "slots": self._slots,
            "metrics": self._metrics,
            "props": lambda query: encode(server_info.props(self._chosen(query).info)),
            "models": self._model_list,
            "models/{id}": self._model_card,
        }

    def _chosen(self, query: Query) -> Model:
        return self._service.find(query.parameters.get("model", ""), None).model

    def _model_list(self, query: Query) -> bytes:
        loaded = [model.info for model in self._service.models() if model.known]
        return encode(server_info.model_list(loaded or [self._chosen(query).info], self._created))

    def _model_card(self, query: Query) -> bytes:
        """A lone model takes any name in a request, so it does here too."""
        model, adapter = self._service.find(query.route.removeprefix("models/"), None)
        return encode(server_info.model_card(model.info, self._created, adapter))

    def _health(self, query: Query) -> bytes:
        """Fails only if no model serves: a router would otherwise take the others out with the one."""
        models = [self._chosen(query)] if query.parameters.get("model") else self._service.models()
        problems = {model.name: model.engine.problem() for model in models}
        if all(problems.values()):
            raise UnavailableError("; ".join(dict.fromkeys(map(str, problems.values()))))
        health: dict[str, object] = {"status": "degraded" if any(problems.values()) else "ok"}
        if len(models) > 1 and query.has_key:
            health["models"] = {name: problem or "ok" for name, problem in problems.items()}
        return encode(health)

    def _slots(self, query: Query) -> bytes:
        model = self._chosen(query)
        status = model.engine.status()
        insists = query.parameters.get("fail_on_no_slot", "0") not in ("", "0", "false")
        if insists and all(slot.state != "idle" and not slot.ahead for slot in status.slots):
            raise OverloadedError("no slot is free")
        return encode(server_info.slots(model.info, status))

    def _metrics(self, query: Query) -> bytes:
        models = self._service.models()
        return generate_latest(_Labelled(models) if len(models) > 1 else models[0].engine.metrics.registry)


class _Labelled:
    """Several engines' metrics as one set, told apart by the label that vLLM uses."""

    def __init__(self, models: list[Model]) -> None:
        self._models = models

    def collect(self) -> Iterable[Metric]:
        up = GaugeMetricFamily("callboard_model_up", "Whether the model is healthy", labels=["model_name"])
        families: dict[str, Metric] = {up.name: up}
        for model in self._models:
            up.add_metric([model.name], model.engine.problem() is None)
            with suppress(UnavailableError):
                for family in model.engine.metrics.registry.collect():
                    merged = families.setdefault(
                        family.name, Metric(family.name, family.documentation, family.type)
                    )
                    for sample in family.samples:
                        merged.add_sample(
                            sample.name, {**sample.labels, "model_name": model.name}, sample.value
                        )
        return families.values()
