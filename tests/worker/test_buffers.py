import numpy as np
import pytest

from engine.plugin import Bucket, Limits, StepPlan
from engine.worker.buffers import Addressing, StepBuffers
from engine_cpu.device import CpuDevice


def plan(starts, lens, tables, rows):
    starts, lens, tables, rows = (np.array(a, np.int32) for a in (starts, lens, tables, rows))
    return StepPlan(np.arange(1, starts[-1] + 1, dtype=np.int32), starts, lens, (tables,), rows)


@pytest.mark.parametrize("context", [64, 1 << 20])
def test_a_smaller_step_leaves_only_padding_of_the_last(context):
    device, limits, sent = CpuDevice("auto", 1), Limits(6, 3, 3, context), []
    upload = device.upload
    device.upload = lambda source, target: (sent.append(source.size), upload(source, target))
    buffers = StepBuffers(device, limits, [Addressing(4)])
    buffers.fill(plan([0, 2, 4, 6], [2, 2, 2], [[1], [2], [3]], [1, 3, 5]))
    sent.clear()

    shape = buffers.fill(plan([0, 3, 4], [6, 1], [[7, 5], [9, 0]], [3]))

    assert shape == Bucket(tokens=4, seqs=2, logit_rows=1, query_len=3, context=6)
    assert sum(sent) < 400
    view = buffers.view(Bucket.largest(limits))
    assert view.batch.limits == limits
    assert view.inputs["token_ids"].tolist() == [1, 2, 3, 4, 0, 0]
    assert view.inputs["positions"].tolist() == [3, 4, 5, 0, 0, 0]
    assert view.inputs["logit_rows"].tolist() == [3, 0, 0]
    for arrays in (view.batch.device, view.batch.host):
        assert arrays.counts.tolist() == [4, 2, 1]
        assert arrays.query_starts.tolist() == [0, 3, 4, 4]
        assert arrays.seq_lens.tolist() == [6, 1, 0]
        assert arrays.slots.tolist() == [31, 20, 21, 36, -1, -1]
        assert arrays.block_tables[:2, :2].tolist() == [[7, 5], [9, 0]]
