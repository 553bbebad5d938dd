"""Runs one pass through a chunk: its compute, its activations, and the framework's hooks."""

from zsim.job.passes import ModuleCall, SegmentPass
from zsim.model.backward import LiveBytes
from zsim.model.tape import LayerCollective
from zsim.model.tensors import Tensors
from zsim.parallel.schedules import PassKind
from zsim.program.operations import COMPUTE, Category, Collective, Effect
from zsim.training.hooks import Hooks, PassContext

_SAVED, _TEMPORARIES = "activations", "temporaries of the running layer"
_COPIES = "autocast copies of weights"
_EMPTY = LiveBytes()


class Autograd:
    """Writes passes. Activations are one pool, so any number of micro-batches can be in flight."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.out = hooks, hooks.out
        self._level = _EMPTY
        """The live bytes of activations, relative to the start of this segment's backward."""

    def run(self, ctx: PassContext) -> None:
        """Write a forward or a backward pass, or one half of a backward."""
        hooks, chunk = self.hooks, ctx.chunk
        run_segment = self._forward if chunk.role == "trained" else self._forward_without_gradients
        hooks.before_pass(ctx)
        for segment_pass in chunk.forward if ctx.kind == "F" else chunk.backward:
            hooks.before_segment(ctx, segment_pass)
            (run_segment if ctx.kind == "F" else self._backward)(ctx, segment_pass)
            hooks.after_segment(ctx, segment_pass)
        hooks.after_pass(ctx)
        if ctx.kind == "F":  # Autocast's cache is cleared.
            cached = sum(each.memory.cached for each in chunk.forward)
            self.out.adjust(_COPIES, Category.PARAMETER, -cached)
        if ctx.kind == "F" and chunk.role != "trained":
            outputs = sum(each.memory.saved.bytes for each in chunk.forward)
            self.out.adjust(_TEMPORARIES, Category.ACTIVATION, -outputs)

    def _forward(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        peak, saved, _, cached, _, largest = segment_pass.memory
        self.out.adjust(_SAVED, Category.ACTIVATION, saved.activations, largest)
        self.out.adjust(_COPIES, Category.PARAMETER, saved.weight_copies + cached)
        temporaries = peak.bytes - saved.bytes - cached
        self.out.scratch(_TEMPORARIES, Category.ACTIVATION, max(temporaries, 0), largest=largest)
        for call in segment_pass.calls:
            self.hooks.before_module(ctx, call)
            self._compute(segment_pass.segment.name, call, Effect.FORWARD, "F")
            self.hooks.after_module(ctx, call)

    def _forward_without_gradients(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        memory, name = segment_pass.memory, segment_pass.segment.name
        if ctx.chunk.role == "reference":
            name = f"{name} of the reference"
        temporaries = "logits and loss" if segment_pass.logits else _TEMPORARIES
        self.out.adjust(_COPIES, Category.PARAMETER, memory.cached)
        peak, first = max(memory.forward_peak.bytes - memory.cached, 0), ctx.chunk.forward[0]
        if ctx.chunk.role != "reference" and segment_pass.segment.is_block:
            peak += first.output_bytes  # The model's forward holds its input through all blocks.
        self.out.scratch(temporaries, Category.ACTIVATION, peak, largest=memory.largest)
        self.out.adjust(_TEMPORARIES, Category.ACTIVATION, memory.saved.bytes)
        for call in segment_pass.calls:
            self.hooks.before_module(ctx, call)
            self._compute(name, call, Effect.NONE, "F")
            self.hooks.after_module(ctx, call)

    def _backward(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        freed, held = segment_pass.memory.freed, segment_pass.memory.held_for_weights
        if ctx.kind == "W":
            for call in (call for call in segment_pass.calls if call.kind == "backward"):
                self._module_backward(ctx, segment_pass.segment.name, call)
            self.out.adjust(_SAVED, Category.ACTIVATION, -held)
            return
        largest = segment_pass.memory.largest
        for call in segment_pass.calls:
            if call.lead and (not call.peak or call.lead.bytes > call.peak.bytes):
                self._move_to(call.lead, largest)
            if call.peak:
                self._move_to(call.peak, largest)
            self._module_backward(ctx, segment_pass.segment.name, call)
        # The gradient that it hands on may leave the level above where it began.
        change = (held if ctx.kind == "I" else 0) - freed.activations
        self._move_to(LiveBytes(min(change, 0), -freed.weight_copies), largest)
        self.out.adjust(_SAVED, Category.ACTIVATION, max(change, 0))
        self._level = _EMPTY

    def _module_backward(self, ctx: PassContext, name: str, call: ModuleCall) -> None:
        """Write one leaf module's backward, allocate its gradients, and tell the hooks of them."""
        hooks = self.hooks
        hooks.before_module(ctx, call)
        if call.kind == "recompute":
            self._compute(f"{name} again", call, Effect.FORWARD, "F")
        elif ctx.kind == "I":
            self._compute(name, call, Effect.BACKWARD, "I")
        else:
            self._compute(name, call, Effect.BACKWARD, ctx.kind, call.complete)
            hooks.gradients.accumulate(call)
            for tensor in call.ready:
                hooks.gradient_ready(ctx, tensor)
        hooks.after_module(ctx, call)

    def _move_to(self, level: LiveBytes, largest: int) -> None:
        """Bytes above the segment's start are temporaries, and those below it were released."""
        (old, old_copies), (new, copies), out = self._level, level, self.out
        below, above = min(new, 0) - min(old, 0), max(new, 0) - max(old, 0)
        changes = [(below, _SAVED), (above, _TEMPORARIES)]
        for change, name in changes if below < above else reversed(changes):
            if change:
                out.adjust(name, Category.ACTIVATION, change, largest)
        if copies != old_copies:
            out.adjust(_COPIES, Category.PARAMETER, copies - old_copies)
        self._level = level

    def _compute(
        self,
        name: str,
        call: ModuleCall,
        effect: Effect,
        kind: PassKind,
        gradients: Tensors = (),
    ) -> None:
        """Write the call's kernels and collectives. The collectives go with the input's half."""
        out, pending = self.out, 0.0
        for seconds, weight_seconds, collectives in call.spans:
            if kind != "W":
                pending += seconds
            if kind != "I":
                pending += weight_seconds
            if collectives and kind != "W":
                beside = seconds if kind == "I" else seconds + weight_seconds
                if pending > beside:
                    out.add_compute(name, pending - beside, effect, call.module.tensors)
                started = [self._start(collective, blocks=not beside) for collective in collectives]
                if beside:
                    out.add_compute(name, beside, effect, call.module.tensors)
                out.wait(*started)
                pending = 0.0
        if gradients:
            pending += self.hooks.gradients.adding_seconds(gradients)
        if pending or gradients or not call.spans[-1].collectives:
            out.add_compute(name, pending, effect, call.module.tensors, gradients)

    def _start(self, collective: LayerCollective, blocks: bool) -> Collective:
        group = self.hooks.stage.job.mesh.group(*collective.axes)
        stream = f"{collective.axes[-1].replace('_', ' ')} communication"
        name, op, size = collective.name, collective.op, collective.bytes
        return self.out.collective(name, op, size, group, COMPUTE if blocks else stream)
