"""Follows a step's actions, and writes the program that a framework's hooks make of them."""

from collections.abc import Sequence
from typing import get_args

from zsim.job.chunks import Chunk, Role
from zsim.job.weights import refresh_fp8_copies
from zsim.parallel.schedules import PassKind
from zsim.program.operations import STEP_PHASES, Allocate, Label, Pass
from zsim.training.actions import Action, move, rollout_actions, step_actions
from zsim.training.autograd import Autograd
from zsim.training.engine_side import EngineSide
from zsim.training.hooks import Hooks, PassContext
from zsim.training.offload import Offloader
from zsim.training.p2p import P2pWriter
from zsim.training.reference import ReferenceHooks
from zsim.training.weight_sync import write_sync


class Interpreter:
    """Writes one pipeline stage's steps. Equal passes and equal steps are written only once."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.step_policy, self.out, self.job = (
            hooks,
            hooks.step_policy,
            hooks.out,
            hooks.stage.job,
        )
        self.reference = ReferenceHooks(hooks.stage)
        self.actions = step_actions(self.job, self.step_policy)
        rollout = self.job.rollout
        self.offloader = Offloader(self.out, rollout.section.offload if rollout else ())
        self.engine = EngineSide(hooks.stage, rollout) if rollout else None
        self.step = 0
        own = Autograd(hooks)
        self._autograd = dict.fromkeys(get_args(Role), own) | {
            "reference": Autograd(self.reference)
        }
        self._p2p: dict[tuple[Chunk, ...], P2pWriter] = {}
        self._written: dict[PassContext, Pass] = {}
        self._passes: list[Pass] = []
        self._left_for_update: dict[Allocate, None] = {}
        self._steady_step: list[Pass] = []

    def write_steps(self) -> None:
        """Add the job's `written_steps` to the program."""
        for step in self.job.written_steps:
            self.step = step - 1
            self.write_step()

    def write_step(self) -> None:
        """Add the next step to the program. An RL step has one optimizer step for all of them."""
        self.step += 1
        if rollout := self.job.rollout:
            self.follow(rollout_actions(self.job, rollout))
        self._write_optimizer_step()
        if rollout:
            self.follow([move(self.job, "update")])

    def _write_optimizer_step(self) -> None:
        out = self.out
        if self._steady_step:
            out.repeat(self._steady_step, self.step)
            return
        first = len(out.passes)
        out.begin(self.step, "forward")
        self.hooks.before_step(self.step)
        if self._passes and self.step_policy.passes_are_steady:
            out.repeat(self._passes, self.step)
            out.live |= self._left_for_update  # They allocate again what the last update freed.
        else:
            held, self._written = set(out.live), {}
            self.follow(self.actions[:-1])
            self._passes = out.passes[first + 1 :]
            self._left_for_update = {each: None for each in out.live if each not in held}
        self.follow(self.actions[-1:])
        if self.step > self.step_policy.warm_up_steps:
            self._steady_step = out.passes[first:]

    def follow(self, actions: Sequence[Action]) -> None:
        """Add these actions to the program, in the current step."""
        for action in actions:
            match action.kind:
                case "F" | "B" | "I" | "W":
                    self._run_pass(action, action.kind)
                case "P2P":
                    self._transfer(action)
                case _:
                    self.out.begin(self.step, action.phase)
                    self._call_hook(action)

    def _chunks(self, action: Action) -> tuple[Chunk, ...]:
        batch = action.batch
        return self.job.chunks_of(action.model, batch.sequences, batch.length, batch.document)

    def _transfer(self, action: Action) -> None:
        if (chunks := self._chunks(action)) not in self._p2p:
            self._p2p[chunks] = P2pWriter(self.job, self.out, chunks)
        self._p2p[chunks].write(action.p2p, self.step, action.phase)

    def _run_pass(self, action: Action, kind: PassKind) -> None:
        batch, asked, trains = action.batch, self.step_policy, action.phase in STEP_PHASES
        ctx = PassContext(
            kind,
            self._chunks(action)[action.chunk],
            is_first=trains and batch.number == 0 and kind in asked.sees_first,
            is_last=batch.is_last and kind in asked.sees_last,
        )
        label = Label(kind, batch.number, action.chunk, action.model)
        if trains and asked.reuses_passes and (earlier := self._written.get(ctx)):
            self.out.rerun(earlier, self.step, label)
        else:
            self._written[ctx] = self.out.begin(self.step, action.phase, label=label)
            self._autograd[action.model].run(ctx)

    def _call_hook(self, action: Action) -> None:
        match action.kind:
            case "UNSHARD":
                self.hooks.unshard(action.chunk)
            case "WAIT_UNSHARD":
                self.hooks.wait_for_unshard(action.chunk)
            case "RESHARD":
                self.hooks.reshard(action.chunk)
            case "REDUCE_GRAD":
                self.hooks.reduce_gradients(action.chunk)
            case "FINALIZE_GRADS":
                self.hooks.finalize_gradients()
            case "UPDATE":
                self.hooks.update()
                refresh_fp8_copies(self.job, self.out)
            case _:
                self._act_in_rollout(action)

    def _act_in_rollout(self, action: Action) -> None:
        assert self.engine
        match action.kind:
            case "MOVE":
                self.offloader.keep_only(action.keeps)
            case "SYNC":
                self.hooks.before_save()
                self.engine.wake_weights()
                write_sync(self.hooks.stage, self.engine.rollout)
            case "GENERATE":
                self.engine.generate()
            case "END_FORWARDS":
                self.hooks.after_evaluation()
