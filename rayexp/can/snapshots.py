"""`phaseA_state_<topology>.json`, in the format of the paper's reference implementation."""

import gzip
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from rayexp.custom_models.attractor.network import Network
from rayexp.custom_models.attractor.settings import AttractorSettings
from rayexp.custom_models.attractor.wiring import cue_images
from rayexp.custom_models.kernels.spikes import GROUP
from rayexp.errors import InputError

MAX_BYTES = 2**28  # unpacked; the paper's network takes 4 MB

_Values = list[Annotated[float, Field(ge=-1e6, le=1e6)]]


class _Neuron(BaseModel):
    v_reset: Literal[0]
    refractory_period: Literal[2]
    noise_std: float


class _Snapshot(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    topology: str
    neuronParams: _Neuron
    W_attr: _Values
    W_next: _Values
    W_prev: _Values | None = None
    W_in: _Values
    W_out: _Values
    digitPrototypes: list[_Values | None]


def read_snapshot(settings: AttractorSettings) -> Network | None:
    """The network in `phase_a.snapshot`, if that is set. It may be gzipped."""
    if (path := settings.phase_a.snapshot) is None:
        return None
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"a snapshot has at most {MAX_BYTES:,} bytes")
        return _network(_Snapshot.model_validate_json(content.decode("utf-8-sig")), settings)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        problem = str(error)
    raise InputError(f"Can't read phase_a.snapshot={path}: {problem}.")


def _network(saved: _Snapshot, settings: AttractorSettings) -> Network:
    wanted, neurons = settings.network, settings.network.symbols * GROUP
    if saved.topology.lower() != wanted.cues:
        raise ValueError(f"it is of a {saved.topology}, and network.cues={wanted.cues}")
    if saved.neuronParams.noise_std != wanted.noise:
        raise ValueError(f"it needs network.noise={saved.neuronParams.noise_std}")
    rows = [row or [0.0] * neurons for row in saved.digitPrototypes]
    flat: dict[str, Any] = dict(saved) | {"W_prev": saved.W_prev or saved.W_next}
    flat["prototypes"] = [value for row in rows for value in row]
    shapes = dict.fromkeys(("W_attr", "W_next", "W_prev"), (neurons, neurons))
    shapes |= dict.fromkeys(("W_out", "prototypes"), (wanted.symbols, neurons))
    shapes["W_in"] = neurons, cue_images(wanted.cues, wanted.symbols).shape[1]
    for name, (height, width) in shapes.items():
        if len(flat[name]) != height * width:
            raise ValueError(
                f"{name} has {len(flat[name]):,} values, and network.symbols={wanted.symbols} "
                f"needs {height} rows of {width}"
            )
    return Network.of(wanted, {name: np.reshape(flat[name], shapes[name]) for name in shapes})


def write_snapshot(path: Path, network: Network, settings: AttractorSettings) -> None:
    matrices, dynamics, symbols = network.matrices(), settings.phase_a, settings.network.symbols
    sizes = {"N": network.neurons, "sdrDim": len(network.inputs), "numDigits": symbols}
    content = {
        "topology": settings.network.cues,
        "net": sizes | {"readoutDim": symbols},
        "neuronParams": dynamics.model_dump(include={"v_th", "alpha", "k_inhib"})
        | {"v_reset": 0, "noise_std": settings.network.noise, "refractory_period": 2},
        "learnParams": settings.training.model_dump(include={"eta_attr", "eta_out"})
        | {"eta_trans": 0},
        "activityMode": "spike",
        "activityAlpha": settings.physics.beta,
        **{name: matrices[name].ravel().tolist() for name in matrices if name.startswith("W_")},
        "digitPrototypes": matrices["prototypes"].tolist(),
    }
    path.write_bytes(gzip.compress(to_json(content), 1, mtime=0))
