"""Which part of a model one worker holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.plugin import Config, EngineError


@dataclass(frozen=True)
class Share:
    """One worker's place among those that divide something."""

    rank: int = 0
    size: int = 1

    def of(self, count: int, unit: int = 1) -> range:
        """Its part of `count` things, cut at multiples of `unit` if there are enough of them."""
        unit = unit if count >= unit * self.size else 1
        units = -(-count // unit)
        start, stop = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, count))

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """Its query heads and its KV heads. Where workers outnumber KV heads, some share one."""
        if self.size > heads:
            raise EngineError(
                f"--tensor-parallel-size is {self.size}, but the model has only {heads} heads to "
                "share out. Lower it, and use --pipeline-parallel-size for more workers."
            )
        group = heads // kv_heads
        if self.size <= kv_heads:
            kv = self.of(kv_heads)
            return range(kv.start * group, kv.stop * group), kv
        teams = [Share(head, kv_heads).of(self.size) for head in range(kv_heads)]
        head, team = next((i, team) for i, team in enumerate(teams) if self.rank in team)
        own = Share(team.index(self.rank), len(team)).of(group)
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


@dataclass(frozen=True)
class Shard:
    tensor: Share = Share()
    context: Share = Share()
    pipeline: Share = Share()
    whole_experts: bool = False
    """The workers of `tensor` share out a mixture's experts, and not the rows of each."""

    @classmethod
    def of_rank(cls, config: Config, rank: int) -> "Shard":
        """Neighbouring ranks share a layer. Ranks count on through the copies of the model."""
        shares = []
        for size in (
            config.tensor_parallel_size,
            config.decode_context_parallel_size,
            config.pipeline_parallel_size,
        ):
            rank, place = divmod(rank, size)
            shares.append(Share(place, size))
        tensor, context, pipeline = shares
        return cls(tensor, context, pipeline, config.enable_expert_parallel and tensor.size > 1)

    def experts(self, count: int) -> range:
        """The experts of which it holds anything."""
        if not self.whole_experts:
            return range(count)
        if self.tensor.size > count:
            raise EngineError(
                f"--tensor-parallel-size is {self.tensor.size}, but the model has only {count} "
                "experts to share out. Lower it, or leave out --enable-expert-parallel."
            )
        return self.tensor.of(count)

    def layers(self, starts: Sequence[int], count: int) -> range:
        """Those of its stage, which begins at one of `starts`."""
        if self.pipeline.size > len(starts):
            raise EngineError(
                f"--pipeline-parallel-size is {self.pipeline.size}, but the model can be cut into "
                f"at most {len(starts)} stages. Lower it."
            )
        own = self.pipeline.of(len(starts))
        return range(starts[own.start], starts[own.stop] if own.stop < len(starts) else count)

    def require_one_stage(self) -> None:
        if self.pipeline.size > 1:
            raise EngineError(
                "This model's later layers read the inputs or the KV cache of earlier ones, so it "
                "cannot be cut into stages. Leave out --pipeline-parallel-size, and use "
                "--tensor-parallel-size."
            )

    @property
    def first(self) -> bool:
        """Whether its stage takes token ids in."""
        return self.pipeline.rank == 0

    @property
    def last(self) -> bool:
        """Whether its stage gives logits out."""
        return self.pipeline.rank == self.pipeline.size - 1
