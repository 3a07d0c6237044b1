"""From a Dynamo graph to Specs. Nothing here knows of devices or kernels.

trace       runs the graph on fake tensors, and records it as pure ATen operators
describe    says what one element of a recorded tensor is, by the `rules`, over named `axes`
weights     reads such a description as a softmax of scores
reading     puts the parts of a site together
recognise   checks that fusing it is safe, and what else the call must return
layout      sorts the axes into batch, head, query and key
emit        writes the operator call into the Dynamo graph, through a `builder`
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from compile_attn.patterns.builder import Builder
from compile_attn.patterns.candidates import find_candidates, find_loose_ends
from compile_attn.patterns.emit import emit
from compile_attn.patterns.recognise import Recogniser
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.trace import may_hold_attention, trace


@dataclass(frozen=True)
class Outcome:
    """What became of one site. It was fused unless there is a refusal or an error."""

    location: str
    refusal: Refusal | None = None
    error: Exception | None = None


def rewrite(
    module: fx.GraphModule, backend: str, serves: Callable[[torch.device], bool]
) -> Iterator[Outcome]:
    """Replace each attention site, all or nothing. `backend` is passed on to the operators."""
    try:
        traces = trace(module) if may_hold_attention(module) else []
        work = [(each, Builder(each), find_candidates(each)) for each in traces]
    except Refusal as refusal:
        yield Outcome("the graph", refusal)
        return
    except Exception as error:
        yield Outcome("the graph", error=error)
        return
    for each, builder, found in work:
        outcomes, recogniser = [], Recogniser(found)
        for candidate in found:
            location = candidate.contraction.step.location
            try:
                if (site := recogniser.recognise(candidate)) is None:
                    continue
                if not serves(device := candidate.contraction.device):
                    raise Refusal(Reason.DEVICE, str(device))
                with builder.transaction():
                    emit(site, builder, backend)
                outcomes.append(Outcome(location))
            except Refusal as refusal:
                outcomes.append(Outcome(location, refusal))
            except Exception as error:
                outcomes.append(Outcome(location, error=error))
        builder.finish()
        outcomes += [
            Outcome(x.step.location, Refusal(Reason.CUT)) for x in find_loose_ends(each, found)
        ]
        yield from outcomes
