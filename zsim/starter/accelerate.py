"""Reads an accelerate config: DeepSpeed, FSDP or plain multi-GPU."""

from pathlib import Path
from typing import Any

from zsim.errors import ScenarioError
from zsim.files import read_text
from zsim.scenario.document import parse_document
from zsim.scenario.loading import Origin
from zsim.schema import Count, choose, parse_value
from zsim.starter.draft import Draft

Config = dict[str, Any]
_FSDP_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_DEEPSPEED_KEYS = {
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
}


def read_accelerate(path: Path, draft: Draft) -> Path | None:
    """Gives the ds_config that it points to, if any."""
    data, lines = parse_document(read_text(path), str(path))
    with Origin(path, lines).locating():
        return _Reader(path, parse_value(Config, data, ""), draft).read()


class _Reader:
    def __init__(self, path: Path, config: Config, draft: Draft) -> None:
        self.path, self.config, self.draft = path, config, draft
        stated = config.get("mixed_precision") or "no"
        self.dtype = choose(stated, ("no", "bf16", "fp16"), "precision", "mixed_precision")

    def read(self) -> Path | None:
        kinds = ("deepspeed", "fsdp", "multi_gpu", "no")
        if self.config.get("distributed_type") is None:
            message = "an accelerate config has this key; for a ds_config, use --deepspeed"
            raise ScenarioError(message, "distributed_type")
        kind = choose(self.config["distributed_type"], kinds, "type", "distributed_type")
        self._cluster()
        if str(self._section("dynamo_config").get("dynamo_backend") or "no").lower() != "no":
            self._put("training.compile", True, "dynamo_backend")
        if kind == "deepspeed":
            return self._deepspeed(self._section("deepspeed_config"))
        if kind == "fsdp":
            self._fsdp(self._section("fsdp_config"))
        else:
            self._framework("ddp", "autocast")
        return None

    def _section(self, key: str) -> Config:
        section: Config = parse_value(Config, self.config.get(key) or {}, key)
        return section

    def _put(self, key: str, value: Any, source: str, how: str = "read") -> None:
        self.draft.put(key, value, f"{how} from {source} in {self.path.name}")

    def _cluster(self) -> None:
        for key, value in self._section("parallelism_config").items():
            if key.endswith(("tp_size", "cp_size", "sp_size")) and value != 1:
                raise ScenarioError(
                    "zsim simulates data parallelism only", f"parallelism_config.{key}"
                )
        if "num_processes" in self.config:
            ranks = parse_value(Count, self.config["num_processes"], "num_processes")
            machines = parse_value(Count, self.config.get("num_machines", 1), "num_machines")
            self._put("cluster.ranks", ranks, "num_processes")
            self._put("cluster.ranks_per_node", -(-ranks // machines), "num_machines", "derived")

    def _framework(self, name: str, layout: str) -> None:
        self.draft.choose_framework(name, f"derived from distributed_type in {self.path.name}")
        precision = "fp32" if self.dtype == "no" else f"{self.dtype}-{layout}"
        if "mixed_precision" in self.config:
            self._put("training.precision", precision, "mixed_precision", "derived")
        self.draft.put("training.precision", precision, "assumed, as accelerate does")

    def _deepspeed(self, section: Config) -> Path | None:
        if "zero3_init_flag" in section:
            start = "meta" if section["zero3_init_flag"] else "every-rank"
            self._put("checkpoint.start", start, "zero3_init_flag", "derived")
        if not (file := section.get("deepspeed_config_file")):
            self._framework("deepspeed", "master")
            for key, place in _DEEPSPEED_KEYS.items():
                self._put(f"sharding.options.{place}", section.get(key), key)
            self.draft.put(
                "sharding.options.zero_optimization.stage", 2, "assumed, as accelerate does"
            )
            return None
        if both := [key for key in _DEEPSPEED_KEYS if key in section]:
            message = "accelerate refuses this beside deepspeed_config_file; remove one"
            raise ScenarioError(message, f"deepspeed_config.{both[0]}")
        if self.dtype != "no":
            self._framework("deepspeed", "master")
        # accelerate resolves it from where it is launched, which a config does not record.
        places = (
            self.path.parent / str(file),
            Path(str(file)),
            self.path.parent / Path(str(file)).name,
        )
        if not (found := [place for place in places if place.is_file()]):
            raise ScenarioError(
                f"there is no file {file}", "deepspeed_config.deepspeed_config_file"
            )
        return found[0]

    def _fsdp(self, section: Config) -> None:
        key = (
            "fsdp_sharding_strategy"
            if section.get("fsdp_sharding_strategy")
            else "fsdp_reshard_after_forward"
        )
        stated = str(section.get(key, True)).lower()
        spellings = {"true": "full_shard", "false": "shard_grad_op"}
        spellings |= {str(number): name for number, name in enumerate(_FSDP_STRATEGIES, 1)}
        strategy = choose(
            spellings.get(stated, stated), _FSDP_STRATEGIES, "strategy", f"fsdp_config.{key}"
        )
        self._framework("fsdp", "master")
        if strategy in ("shard_grad_op", "hybrid_shard_zero2"):
            self._put("sharding.options.reshard_after_forward", False, key, "derived")
        node = min(
            self.draft.get("cluster.ranks_per_node") or 8, self.draft.get("cluster.ranks") or 8
        )
        groups = {"no_shard": 1, "hybrid_shard": node, "hybrid_shard_zero2": node}
        self._put("sharding.shard_group", groups.get(strategy), key, "derived")
        size = self._section("parallelism_config").get("parallelism_config_dp_shard_size")
        self._put("sharding.shard_group", size, "dp_shard_size")
        for flag, place, values in (
            ("fsdp_offload_params", "sharding.options.offload_policy", (None, "cpu")),
            ("fsdp_activation_checkpointing", "training.recompute", (None, "full")),
            ("fsdp_cpu_ram_efficient_loading", "checkpoint.start", ("every-rank", "one-rank")),
        ):
            if flag in section:
                self._put(
                    place,
                    values[parse_value(bool, section[flag], f"fsdp_config.{flag}")],
                    flag,
                    "derived",
                )
        if str(section.get("fsdp_state_dict_type")).upper() == "FULL_STATE_DICT":
            self._put("checkpoint.mode", "consolidated", "fsdp_state_dict_type", "derived")
