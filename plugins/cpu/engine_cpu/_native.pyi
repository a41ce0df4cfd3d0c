"""The native module. `native/kernel_set.h` documents the kernels."""

from enum import Enum
from typing import overload

PANEL: int
EXCHANGE_BUFFER_BYTES: int
EXCHANGE_RANK_BYTES: int

class Format(Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    fp8 = 3
    int4 = 4
    Q4_0 = 5
    Q4_1 = 6
    Q5_0 = 7
    Q5_1 = 8
    Q8_0 = 9
    IQ4_NL = 10
    MXFP4 = 11
    NVFP4 = 12
    Q2_K = 13
    Q3_K = 14
    Q4_K = 15
    Q5_K = 16
    Q6_K = 17
    IQ4_XS = 18
    IQ1_S = 19
    IQ1_M = 20
    IQ2_XXS = 21
    IQ2_XS = 22
    IQ2_S = 23
    IQ3_XXS = 24
    IQ3_S = 25

class Encoding(Enum):
    float32 = 0
    padded = 1
    bfloat16 = 2
    quantized = 3

class Unary(Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    rsqrt = 4
    sqrt = 5
    exp = 6
    sigmoid = 7
    tanh = 8
    softplus = 9

class Binary(Enum):
    add = 0
    sub = 1
    mul = 2
    div = 3
    max = 4
    min = 5
    at_least = 6

class Reduction(Enum):
    mean = 0
    sum = 1
    max = 2

def group_bytes(of: Format | Encoding, /) -> int: ...
def panel_bytes(format: Format, inputs: int, /) -> int: ...

class Rows:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        data: int,
        stride: int,
        capacity: int,
        width: int,
        encoding: Encoding,
        live: int,
        parts: int,
        part_stride: int,
        /,
    ) -> None: ...

class Band:
    def __init__(
        self,
        data: int,
        format: Format,
        first: int,
        outputs: int,
        inputs: int,
        factors: int,
        codebook: int,
        /,
    ) -> None: ...

class Matrix:
    def __init__(self, bands: list[Band], /) -> None: ...

class StoredRows:
    def __init__(
        self, words: int, stride: int, count: int, scales: int, scale_stride: int, /
    ) -> None: ...

class KvCache:
    def __init__(
        self,
        data: int,
        block_stride: int,
        format: Format,
        kv_heads: int,
        head_size: int,
        keys_only: bool,
        fp8: bool,
        compression: int,
        columns: int,
        /,
    ) -> None: ...

class States:
    def __init__(self, data: int, block_stride: int, block_size: int, /) -> None: ...

class Exchange:
    def __init__(self, memory: int, rank: int, size: int, file: int, /) -> None: ...

class Adapters:
    def __init__(self, inner: Rows, chosen: Rows, up: Matrix, /) -> None: ...

class Epilogue:
    def __init__(
        self,
        bias: Rows,
        base: Rows,
        adapters: Adapters | None,
        activation: Unary | None,
        gated: bool,
        also: Rows,
        /,
    ) -> None: ...

class Norm:
    def __init__(self, weight: Rows, bias: Rows, eps: float, centred: bool, /) -> None: ...

class Sequences:
    def __init__(
        self, query_starts: Rows, lengths: Rows, block_tables: Rows, lookahead: Rows, /
    ) -> None: ...

class Scoring:
    def __init__(
        self,
        scale: float,
        soft_cap: float,
        window: int,
        chunk: int,
        causal: bool,
        partial: bool,
        compression: int,
        selected_group: int,
        /,
    ) -> None: ...

class KernelSet:
    name: str
    def operand(self, format: Format, /) -> Encoding: ...

def kernel_sets() -> list[KernelSet]: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...
    def close(self) -> None: ...

class Program:
    stages: int
    def __init__(self, kernels: KernelSet, pool: Pool, /) -> None: ...
    def run(self) -> None: ...
    def trace(self) -> list[int]: ...
    def pack(self, source: Rows, target: Band, /) -> None: ...
    def pack_stored(self, sources: list[StoredRows], target: Band, /) -> None: ...
    def pack_integers(self, values: Rows, scales: Rows, zeros: Rows, target: Band, /) -> None: ...
    def embed(self, ids: Rows, weight: Matrix, out: Rows, /) -> None: ...
    def linear(self, x: Rows, weight: Matrix, epilogue: Epilogue, out: Rows, /) -> None: ...
    def segment_linear(
        self,
        x: Rows,
        weight: Matrix,
        segments: Rows,
        outputs: int,
        epilogue: Epilogue,
        out: Rows,
        /,
    ) -> None: ...
    def copy(self, x: Rows, rows: Rows, out: Rows, /) -> None: ...
    def unary(self, kind: Unary, x: Rows, out: Rows, /) -> None: ...
    def binary(self, kind: Binary, a: Rows, b: Rows, out: Rows, /) -> None: ...
    def gated_act(self, kind: Unary, x: Rows, out: Rows, /) -> None: ...
    def concat(self, pieces: list[Rows], out: Rows, /) -> None: ...
    def gather(self, x: Rows, indices: Rows, out: Rows, /) -> None: ...
    def reduce(self, kind: Reduction, x: Rows, out: Rows, /) -> None: ...
    def top_k(self, x: Rows, values: Rows, indices: Rows, /) -> None: ...
    def weighted_sum(self, x: Rows, weights: Rows, out: Rows, /) -> None: ...
    def sinkhorn(self, x: Rows, iterations: int, eps: float, out: Rows, /) -> None: ...
    def norm(
        self, x: Rows, residual: Rows, norm: Norm, sum: Rows, out: Rows, also: Rows, /
    ) -> None: ...
    def rope_write_kv(
        self,
        x: Rows,
        out: Rows,
        positions: Rows,
        table: Rows,
        keys: Rows,
        values: Rows,
        slots: Rows,
        cache: KvCache | None,
        /,
    ) -> None: ...
    def attend(
        self,
        queries: Rows,
        cache: KvCache,
        sequences: Sequences,
        scoring: Scoring,
        sinks: Rows,
        selected: Rows,
        bias: Rows,
        out: Rows,
        /,
    ) -> None: ...
    def select_keys(
        self,
        queries: Rows,
        weights: Rows,
        cache: KvCache,
        sequences: Sequences,
        scoring: Scoring,
        out: Rows,
        /,
    ) -> None: ...
    def store_runs(self, scores: Rows, values: Rows, slots: Rows, cache: KvCache, /) -> None: ...
    def compress(
        self, cache: KvCache, sequences: Sequences, scoring: Scoring, out: Rows, /
    ) -> None: ...
    def convolve(
        self, x: Rows, taps: Rows, states: States, sequences: Sequences, out: Rows, /
    ) -> None: ...
    def delta_rule(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows,
        log_decay: Rows,
        strengths: Rows,
        states: States,
        sequences: Sequences,
        out: Rows,
        /,
    ) -> None: ...
    def hash_ngrams(
        self,
        ids: Rows,
        multipliers: Rows,
        moduli: Rows,
        separator: int,
        states: States,
        sequences: Sequences,
        out: Rows,
        /,
    ) -> None: ...
    def scan(
        self,
        x: Rows,
        decay: Rows,
        b: Rows,
        c: Rows,
        states: States,
        sequences: Sequences,
        out: Rows,
        /,
    ) -> None: ...
    def publish(self, peers: Exchange, x: Rows, first: int, most: int, /) -> None: ...
    def all_reduce(self, peers: Exchange, out: Rows, first: int, most: int, /) -> None: ...
    def all_gather(self, peers: Exchange, out: Rows, first: int, most: int, /) -> None: ...
    def sample(self, logits: Rows, settings: Rows, tokens: Rows, /) -> None: ...
    def logprobs(
        self, logits: Rows, tokens: Rows, chosen: Rows, top_ids: Rows, top_values: Rows, /
    ) -> None: ...
    def mask_logits(self, logits: Rows, rows: Rows, bits: Rows, /) -> None: ...
    def read_peak(self, data: Rows, /) -> None: ...
    def multiply_peak(self, format: Format, multiply_adds: float, /) -> None: ...
