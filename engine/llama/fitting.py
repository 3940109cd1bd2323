"""Fits a model to the devices, before any of its weights are loaded.

Trying and failing would not do: Windows' driver spills into host memory in place of failing, and CUDA ends the process
when it lacks scratch memory. The weights' sizes come from the file. What a context takes depends on the architecture,
so the library is asked, in a dry run that allocates nothing. Its answer depends a little on where the layers are, so
the dry run is repeated until the placement stands.
"""

from collections.abc import Sequence
from typing import NamedTuple

from callboard.protocols.errors import ModelError

from ..settings import Settings
from . import sizing
from .context import open_context
from .devices import Device
from .files import GgufFiles
from .kinds import examine
from .model import ON_HOST, OnDevice, Placement, open_model
from .placement import Layer, Offload, read_layers, retreats, split

# Once some weights stay on the CPU anyway, a few more buy this part of the devices' memory for a longer context.
_CONTEXT_SHARE = 0.1
_MIB = 2**20


class _Needs(NamedTuple):
    """The bytes that a context takes."""

    state: int = 0
    """For all layers, in the smallest context that we would choose."""
    longest_state: int = 0
    """The same, in the longest."""
    compute: int = 0
    """On each device, in the smallest."""
    compute_per_token: float = 0.0


def fit(files: GgufFiles, settings: Settings, devices: Sequence[Device], reserved: int = 0) -> Placement:
    """`reserved` is for what will join the model on the devices. Raises if `gpu_layers` is given and cannot fit."""
    if settings.gpu_layers == 0 or not devices:
        return ON_HOST
    if not 0 < files.outline.layers <= sizing.MAX_LAYERS:
        raise ModelError(f"cannot load {files.path}: it says that it has {files.outline.layers} layers")
    fitter = _Fitter(read_layers(files), settings, devices, reserved)
    placement = fitter.whole()
    while True:
        fitter.see(_dry_run(files, settings, placement))
        earlier, placement = placement, fitter.choose(files)
        if not placement.devices or _layout(placement) == _layout(earlier):
            return placement


def _layout(placement: Placement) -> object:
    return placement.offload, [part.device.pointer for part in placement.devices]


class _Fitter:
    def __init__(
        self, layers: list[Layer], settings: Settings, devices: Sequence[Device], reserved: int
    ) -> None:
        self._layers = layers
        self._settings = settings
        self._devices = devices
        self._reserved = reserved
        self._needs = _Needs()

    def see(self, needs: _Needs) -> None:
        """Needs only ever grow, so that the search ends."""
        self._needs = _Needs._make(map(max, self._needs, needs))

    def whole(self) -> Placement:
        """All layers on the last device, whether or not they fit, which is all the same to a dry run."""
        return Placement((OnDevice(self._devices[-1], len(self._layers), 1.0),), Offload(len(self._layers)))

    def choose(self, files: GgufFiles) -> Placement:
        wanted = self._settings.gpu_layers
        if wanted is None:
            return self._best()
        offload = Offload(len(self._layers) if wanted < 0 else min(wanted, len(self._layers)))
        # The user's choice may take the margin, and leave room for only the shortest context.
        least = self._needs.state if self._settings.ctx_size else self._needs.state // 8
        found = self._placed(offload, self._needs.state) or self._placed(offload, least, keeps_margin=False)
        if found is None:
            raise ModelError(self._refusal(files, offload, least))
        return found

    def _best(self) -> Placement:
        needs = self._needs
        if whole := self._placed(Offload(len(self._layers)), needs.state):
            return whole
        state = min(needs.longest_state, needs.state + _CONTEXT_SHARE * sum(self._rooms(keeps_margin=True)))
        return next(filter(None, (self._placed(offload, state) for offload in retreats(self._layers))))

    def _placed(self, offload: Offload, state: float, keeps_margin: bool = True) -> Placement | None:
        if not offload.gpu_layers:
            return ON_HOST
        if (counts := split(self._sizes(offload, state), self._rooms(keeps_margin))) is None:
            return None
        used = [(device, count) for device, count in zip(self._devices, counts, strict=True) if count]
        blocks = len(self._layers) - 1
        parts = [
            # The last device's last layer is the output, which has no state.
            OnDevice(device, count, (count - (index == len(used) - 1)) / blocks)
            for index, (device, count) in enumerate(used)
        ]
        return Placement(
            devices=tuple(parts),
            offload=offload,
            device_weights=sum(offload.weights(self._layers)),
            state_bytes=int(state),
            compute_bytes=self._needs.compute,
            compute_bytes_per_token=self._needs.compute_per_token,
        )

    def _sizes(self, offload: Offload, state: float) -> list[float]:
        *blocks, output = offload.weights(self._layers)
        return [*(size + state / (len(self._layers) - 1) for size in blocks), output]

    def _rooms(self, keeps_margin: bool) -> list[float]:
        rooms = [
            sizing.free_bytes(device) - self._needs.compute - (sizing.margin(device) if keeps_margin else 0)
            for device in self._devices
        ]
        # The projector joins the output, on the last device.
        return [*map(float, rooms[:-1]), rooms[-1] - self._reserved]

    def _refusal(self, files: GgufFiles, offload: Offload, state: int) -> str:
        weights = sum(offload.weights(self._layers))
        rest = sum(self._sizes(offload, state)) - weights + self._reserved
        rest += self._needs.compute * len(self._devices)
        free = sum(map(sizing.free_bytes, self._devices))
        fewer = (
            count
            for count in range(offload.gpu_layers, -1, -1)
            if self._placed(Offload(count), self._needs.state)
        )
        context = (
            f"a context of {self._settings.ctx_size:,} tokens" if self._settings.ctx_size else "a context"
        )
        return (
            f"gpu_layers={self._settings.gpu_layers} does not fit: the weights of {files.path} take "
            f"{weights / _MIB:,.0f} MiB, {context} and the rest {rest / _MIB:,.0f} MiB, and {free / _MIB:,.0f} MiB is "
            f"free on {' and '.join(device.name for device in self._devices)}. "
            f"Leave gpu_layers out, or set gpu_layers={next(fewer)}."
        )


def _dry_run(files: GgufFiles, settings: Settings, placement: Placement) -> _Needs:
    with open_model(files, placement, is_dry_run=True) as model:
        plans = sizing.extreme_plans(model, examine(model, settings), settings)
        sizes = []
        for plan in plans:
            with open_context(model, plan) as context:
                sizes.append(context.reserved)
    shortest, longest = sizes
    growth = max(0, longest.device_compute - shortest.device_compute)
    per_token = growth / max(1, plans[1].ctx_size - plans[0].ctx_size)
    return _Needs(shortest.state, longest.state, shortest.device_compute, per_token)
