import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama.model.ports import KvCache
from qnn_llama.runner.engines.buffers import CacheBuffer
from qnn_llama.runner.engines.policies import POLICIES

KEYS, VALUES = KvCache("k", "keys", 0, 2, 4, axis=3), KvCache("v", "values", 0, 2, 4, axis=2)
SLOTS = 12


@given(
    st.sampled_from(list(POLICIES.values())),
    st.sampled_from([KEYS, VALUES]),
    st.lists(st.tuples(st.integers(0, SLOTS), st.integers(1, 5))),
)
def test_the_view_shows_the_valid_entries_after_any_rewinds_and_appends(policy, cache, steps):
    buffer, random = CacheBuffer(cache, policy.view(0, SLOTS), None), np.random.default_rng(0)
    held = np.zeros((0, 2, 4), np.float32)  # [position, KV, D]
    for keep, count in steps:
        held = held[:keep]
        new = random.normal(size=(min(count, SLOTS - len(held)), 2, 4)).astype(np.float32)
        buffer.store(len(held), np.moveaxis(new[:, :, None], 0, cache.axis), len(new))
        held = np.concatenate([held, new])
        view = policy.view(len(held), SLOTS)
        seen = np.moveaxis(buffer.graph_input(view.start), cache.axis, 0)[:, :, 0]
        assert np.array_equal(seen[view.first_slot : view.first_slot + view.length], held)


def test_shift_pointer_moves_the_address_and_smart_mask_doesnt():
    def advance(name, cache):
        buffer = CacheBuffer(cache, POLICIES[name].view(0, SLOTS), None)
        before, after = (buffer.graph_input(POLICIES[name].view(n, SLOTS).start) for n in (2, 5))
        assert after.flags.c_contiguous
        return (after.ctypes.data - before.ctypes.data) // after.itemsize

    assert (advance("shift_pointer", KEYS), advance("shift_pointer", VALUES)) == (3, 3 * 4)
    assert (advance("smart_mask", KEYS), advance("smart_mask", VALUES)) == (0, 0)
