"""One Mamba block, forward and backward, against mambapy."""

import torch

from benchmarks.timing import alone, median_rate

# width, sequences, steps
CASES = {
    "width 128, 8 x 100 steps": (128, 8, 100),
    "width 128, 32 x 256 steps": (128, 32, 256),
    "width 50, 5 x 1,001 steps": (50, 5, 1001),
}


def timed(width, batch, length, *, scan=None, threads=1):
    """With a `scan`, mambapy does the work, on the same weights. Returns a gradient too."""
    from mambapy.mamba import MambaBlock as TheirBlock
    from mambapy.mamba import MambaConfig

    from rayexp.custom_models.mamba import MambaBlock

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    block, inputs = MambaBlock(width), torch.randn(batch, length, width, requires_grad=True)
    state, weights = torch.zeros(batch, block.state_size), block.state_dict()
    if scan:
        block = TheirBlock(MambaConfig(width, 1, pscan=scan == "parallel"))
        block.load_state_dict(weights)

    def iterate():
        block.zero_grad()
        outputs = block(inputs) if scan else block.fast_scan(state, inputs)[0]
        outputs.square().mean().backward()
        return batch * length

    return median_rate(iterate, 3 if scan else 30), block.A_log.grad.numpy()


def run():
    cases, cores = {}, torch.get_num_threads()
    for name, shape in CASES.items():
        rate, ours = alone(timed, *shape)
        peers, difference = {}, 0
        # Its sequential scan's backward pass is quadratic in the length.
        for scan in ("parallel", "sequential")[: 1 + (shape[2] <= 100)]:
            for threads in sorted({1, cores}):
                peer = f"mambapy, {scan} scan, {threads} threads"
                peers[peer], theirs = alone(timed, *shape, scan=scan, threads=threads)
                difference = max(difference, float(abs(ours - theirs).max() / abs(theirs).max()))
        case = {"headline": shape[0] == 128, "rayexp": rate, "peers": peers}
        cases[name] = case | {"gradient_difference": difference}
    return {"unit": "tokens/s", "cases": cases}
