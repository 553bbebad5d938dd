"""When a pipeline rank sends and receives, around the actions of its schedule."""

from functools import lru_cache
from typing import NamedTuple

from zsim.frameworks.pipeline.schedules import Action, Pipeline


class Message(NamedTuple):
    """Activations or their gradients, between two chunks by their positions in the model.

    Micro-batches cross in order, so the two positions are tag enough.
    """

    source: int
    target: int


Messages = tuple[Message, ...]


class Exchange(NamedTuple):
    """What a rank does between two passes, in this order."""

    sends: Messages = ()
    receives: Messages = ()
    awaits: Messages = ()


class Turn(NamedTuple):
    before: tuple[Exchange, ...]
    action: Action
    after: tuple[Exchange, ...]


def turns_of(pipeline: Pipeline, rank: int) -> list[Turn]:
    actions = pipeline.actions(rank)
    crossings = {
        (kind, chunk): _crossings(pipeline, rank, Action(kind, 0, chunk))
        for kind, chunk in {(action.kind, action.chunk) for action in actions}
    }
    needs, makes = zip(*(crossings[a.kind, a.chunk] for a in actions), strict=True)
    if pipeline.overlaps_messages:
        return _overlapped(actions, needs, makes)
    if pipeline.chunks > 1:
        return _in_lockstep(pipeline, rank, actions, needs, makes)
    return _paired(actions, needs, makes)


def _crossings(pipeline: Pipeline, rank: int, action: Action) -> tuple[Messages, Messages]:
    """The message that an action needs from another rank, and the one it makes for another."""
    if action.kind == "W":
        return (), ()
    here, onward = pipeline.position(rank, action.chunk), 1 if action.kind == "F" else -1

    def is_remote(position: int) -> bool:
        return 0 <= position < pipeline.length and pipeline.rank_at(position) != rank

    source, target = here - onward, here + onward
    return (
        (Message(source, here),) if is_remote(source) else (),
        (Message(here, target),) if is_remote(target) else (),
    )


@lru_cache(maxsize=4096)
def _blocking(sends: Messages, receives: Messages) -> tuple[Exchange, ...]:
    return (Exchange(sends, receives, sends + receives),) if sends or receives else ()


def _paired(
    actions: list[Action], needs: tuple[Messages, ...], makes: tuple[Messages, ...]
) -> list[Turn]:
    """A pass's result leaves together with the receive for the next pass."""
    following = (*needs[1:], ())
    return [
        Turn(_blocking((), () if index else needs[0]), action, _blocking(made, needed))
        for index, (action, made, needed) in enumerate(zip(actions, makes, following, strict=True))
    ]


def _overlapped(
    actions: list[Action], needs: tuple[Messages, ...], makes: tuple[Messages, ...]
) -> list[Turn]:
    """Each receive is posted one pass early, and sends are awaited only after the last."""
    following, turns = (*needs[1:], ()), []
    for index, action in enumerate(actions):
        arrival = Exchange(receives=() if index else needs[0], awaits=needs[index])
        before = tuple(filter(any, (arrival, Exchange(receives=following[index]))))
        turns.append(Turn(before, action, (Exchange(makes[index]),) if makes[index] else ()))
    if sent := tuple(dict.fromkeys(message for made in makes for message in made)):
        turns[-1] = turns[-1]._replace(after=(*turns[-1].after, Exchange(awaits=sent)))
    return turns


def _in_lockstep(
    pipeline: Pipeline,
    rank: int,
    actions: list[Action],
    needs: tuple[Messages, ...],
    makes: tuple[Messages, ...],
) -> list[Turn]:
    """Megatron's interleaved 1F1B: one exchange after each pass, or each pair in the steady part.

    A message is received when its sender sends it. So the rank at which a direction wraps around
    receives what the far end has just finished, well before its own pass needs it.
    """
    total, warm_up = len(actions) // 2, pipeline.warm_up(rank)
    arrivals: dict[str, list[Messages]] = {}
    for kind, leading_rank in (("F", 0), ("B", pipeline.ranks - 1)):
        if rank == leading_rank:
            far_end = pipeline.ranks - 1 - rank
            sent = [a for a in pipeline.actions(far_end) if a.kind == kind]
            firsts = (a for a in sent if a.micro_batch == 0)
            made = {a.chunk: _crossings(pipeline, far_end, a)[1] for a in firsts}
            arrivals[kind] = [()] * pipeline.ranks + [made[a.chunk] for a in sent]
        else:
            own = zip(actions, needs, strict=True)
            arrivals[kind] = [needed for a, needed in own if a.kind == kind] + [()]
    turns: list[Turn] = []
    done = {"F": 0, "B": 0}
    sends: Messages = ()
    receives: Messages = ()
    for action, made_here in zip(actions, makes, strict=True):
        done[action.kind] += 1
        sends += made_here
        receives += arrivals[action.kind][done[action.kind]]
        after: tuple[Exchange, ...] = ()
        if action.kind == "B" or done["F"] <= warm_up:
            first_gradient = arrivals["B"][0] if (done["F"], done["B"]) == (warm_up, 0) else ()
            if warm_up == total:
                after = _blocking(sends, receives) + _blocking((), first_gradient)
            else:
                after = _blocking(sends, receives + first_gradient)
            sends = receives = ()
        turns.append(Turn(_blocking((), () if turns else arrivals["F"][0]), action, after))
    return turns
