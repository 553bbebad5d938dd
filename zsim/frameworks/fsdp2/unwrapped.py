"""DTensor's splits and PyTorch's pipelines without `fully_shard`, where there is one data rank."""

from zsim.frameworks.fsdp2.hooks import allocate_receive_buffers
from zsim.model.tensors import elements_of
from zsim.training import comm
from zsim.training.hooks import Hooks


class UnwrappedHooks(Hooks):
    """Each rank keeps its own weights and their gradients, and nothing is gathered or scattered."""

    def start(self) -> None:
        self.stage.allocate_parameters()
        self.stage.optimizer.allocate_master()
        allocate_receive_buffers(self.stage)

    def update(self) -> None:
        stage, width = self.stage, self.gradients.width
        for layout in stage.layouts:  # Over one rank this is free, and marks the gradients final.
            if tensors := layout.job.model.trainable:
                self.out.wait(comm.all_reduce(stage, tensors, elements_of(tensors) * width))
        comm.sum_over_tensor_group(stage, stage.model.trainable, width)
        comm.sum_tied_gradients(stage, width)
        stage.optimizer.clip_sharded_gradients()
        stage.optimizer.step()
        self.gradients.free()
