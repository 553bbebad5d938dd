"""What a scenario asks of a trace, and what a trace cannot give."""

from zsim.errors import ScenarioError
from zsim.model.model import Model
from zsim.model.operators.linear import Linear
from zsim.model.operators.loss import Loss
from zsim.model.operators.traced import Matmul
from zsim.model.readers import live
from zsim.model.workload import SampleBatch, Workload
from zsim.scenario.parallel import DEGREES
from zsim.scenario.settings import Settings


def sample_of(settings: Settings) -> SampleBatch:
    training = settings.training
    unfused = training.attention == "unfused"
    return SampleBatch(training.sequence_length, training.micro_batch, training.inputs, unfused)


def refuse_what_is_not_traced(settings: Settings, model: Model) -> None:
    given = settings.training.inputs.given
    if given and not model.traced_with:
        message = "only a traced model takes this, and this one is not traced; leave it out"
        if not live.is_available():
            message += ", or for a vision-language model pip install 'zsim[torch]'"
        raise ScenarioError(message, f"training.inputs.{given[0]}")
    for name in DEGREES if model.traced_with else ():
        if (getattr(settings.parallel, name) or 1) > 1:
            message = "a trace does not say how a model is cut; use a built-in family or sizes"
            raise ScenarioError(message, f"parallel.{name}")


def limits_of_trace(model: Model, workload: Workload) -> list[str]:
    """A warning for each setting that leaves a traced model as it is."""
    if not model.traced_with:
        return []
    operators = model.graphs[0].operators
    has_loss = any(isinstance(op, Loss) for op in operators)
    has_head = any(isinstance(op, Linear) and op.is_head for op in operators)
    stores_scores = any(isinstance(op, Matmul) and op.kind == "attention" for op in operators)
    limits = {
        "Its norms and activation functions are counted as traced, and not as fused or compiled": (
            workload.fused
        ),
        f"Its loss is counted as traced, and not as {workload.loss}": (
            workload.loss != "full" and not (has_head if workload.loss == "fused" else has_loss)
        ),
        "Its attention spans whole sequences, whatever training.document_length is": (
            workload.document_length
        ),
        "Its own code stores the scores of attention, so no fused kernel is counted there": (
            stores_scores and not model.traced_with.unfused
        ),
    }
    return [f"The model is traced. {limit}." for limit, applies in limits.items() if applies]
