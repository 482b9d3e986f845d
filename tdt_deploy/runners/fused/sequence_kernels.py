"""The kernels after the convolutions. Products take FP16, and sums, norms and states are FP32."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def linear(
    source, weight, bias, target, count,
    STRIDE: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    NORM_OVER: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr, RELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """(count, DEPTH) × (DEPTH, WIDTH). With NORM_OVER, each row is divided by its RMS or its deviation.

    The rest of a norm is linear, so it is already in `weight` and `bias`.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depth = tl.arange(0, BLOCK_DEPTH)
    rows = source + tl.minimum(row, count - 1) * STRIDE + depth[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = tl.zeros((ROWS, BLOCK_DEPTH), tl.float32)
    squares = tl.zeros((ROWS, BLOCK_DEPTH), tl.float32)
    for done in range(0, DEPTH, BLOCK_DEPTH):
        x = tl.load(rows + done)
        total = tl.dot(x, tl.load(weight + (done + depth[:, None]) * WIDTH + column), total)
        sums += x.to(tl.float32)
        squares += x.to(tl.float32) * x.to(tl.float32)
    if NORM_OVER:
        spread = tl.sum(squares, 1) / NORM_OVER
        if CENTRED:
            mean = tl.sum(sums, 1) / NORM_OVER
            spread = tl.maximum(spread - mean * mean, 0.0)
        total *= tl.rsqrt(spread + EPS)[:, None]
    total += tl.load(bias + column)
    if RELU:
        total = tl.maximum(total, 0.0)
    tl.store(target + row * WIDTH + column, total, row < count)


@triton.jit
def frequency_filter(
    source, forward, weight, inverse, target,
    WINDOW: tl.constexpr, FEATURES: tl.constexpr,
    TIMES: tl.constexpr, BINS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """FFT, product, inverse FFT and ReLU. Each matrix is its real part and then its imaginary part.

    `forward` is (2, BINS, TIMES), `weight` (2, BINS, FEATURES) and `inverse` (2, TIMES, BINS).
    """
    time, frequency = tl.arange(0, TIMES), tl.arange(0, BINS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = (tl.program_id(0) * WINDOW + time[:, None]) * FEATURES + column
    x = tl.load(source + cells, time[:, None] < WINDOW, 0.0)
    forward += frequency[:, None] * TIMES + time[None, :]
    real, imaginary = tl.dot(tl.load(forward), x), tl.dot(tl.load(forward + BINS * TIMES), x)
    weight += frequency[:, None] * FEATURES + column
    by_real, by_imaginary = tl.load(weight), tl.load(weight + BINS * FEATURES)
    inverse += time[:, None] * BINS + frequency[None, :]
    y = tl.dot(tl.load(inverse), (real * by_real - imaginary * by_imaginary).to(tl.float16))
    y = tl.dot(tl.load(inverse + TIMES * BINS), (real * by_imaginary + imaginary * by_real).to(tl.float16), y)
    tl.store(target + cells, tl.maximum(y, 0.0), time[:, None] < WINDOW)


@triton.jit
def _sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def gru(
    gates, weight, bias, target,
    WINDOW: tl.constexpr, UNITS: tl.constexpr, LANE: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """One program walks one direction of one window, with the hidden weights in its registers.

    `gates` is the input projection, (frames, 2, 3, UNITS), and `bias` the new gate's hidden bias, (2, UNITS).
    `weight` is (2, 3, UNITS / LANE, UNITS, LANE): that order gives each unit's row to neighbouring threads,
    so its sum needs no shared memory.
    """
    direction = tl.program_id(1)  # 0 is forward
    unit = tl.arange(0, UNITS)
    row, lane = tl.arange(0, UNITS * UNITS // LANE)[:, None], tl.arange(0, LANE)[None, :]
    weight += direction * 3 * UNITS * UNITS + row * LANE + lane
    # Loaded in two dimensions: in three, Triton may spread the wrong one across a warp.
    to_reset = tl.reshape(tl.load(weight), (UNITS // LANE, UNITS, LANE))
    to_update = tl.reshape(tl.load(weight + UNITS * UNITS), (UNITS // LANE, UNITS, LANE))
    to_new = tl.reshape(tl.load(weight + 2 * UNITS * UNITS), (UNITS // LANE, UNITS, LANE))
    new_bias = tl.load(bias + direction * UNITS + unit)
    h = tl.zeros((UNITS,), tl.float32)
    for step in range(WINDOW):
        frame = tl.program_id(0) * WINDOW + tl.where(direction == 0, step, WINDOW - 1 - step)
        given = gates + (2 * frame + direction) * 3 * UNITS + unit
        reset, update, new = tl.load(given), tl.load(given + UNITS), tl.load(given + 2 * UNITS)
        spread = tl.reshape(h, (UNITS // LANE, LANE))[:, None, :]
        reset = _sigmoid(reset + tl.sum(tl.sum(to_reset * spread, 0), 1))
        update = _sigmoid(update + tl.sum(tl.sum(to_update * spread, 0), 1))
        new += reset * (tl.sum(tl.sum(to_new * spread, 0), 1) + new_bias)
        new = 2.0 * _sigmoid(2.0 * new) - 1.0  # tanh
        h = new + update * (h - new)
        tl.store(target + frame * STRIDE + direction * UNITS + unit, h)


@triton.jit(do_not_specialize=["window"])
def mamba_select(
    xz, conv_weight, conv_bias, x_weight, dt_weight, dt_bias, x_out, delta_out, bc_out, window,
    INNER: tl.constexpr, TAPS: tl.constexpr, RANK: tl.constexpr, STATE: tl.constexpr,
):  # fmt: skip
    """One frame's causal convolution and SiLU, and from them its Δ, B and C.

    These mix all channels, so they cannot share a kernel with the scan, which is split by channel.
    """
    frame, channel = tl.program_id(0), tl.arange(0, INNER)
    back = tl.arange(0, TAPS)[:, None]
    earlier = tl.load(xz + (frame - back) * 2 * INNER + channel[None, :], back <= frame % window, 0.0)
    x = tl.sum(earlier * tl.load(conv_weight + back * INNER + channel[None, :]), 0) + tl.load(
        conv_bias + channel
    )
    x *= _sigmoid(x)
    tl.store(x_out + frame * INNER + channel, x)
    rank, bc = tl.arange(0, RANK), tl.arange(0, 2 * STATE)
    low_rank = tl.sum(tl.load(x_weight + rank[:, None] * INNER + channel[None, :]) * x[None, :], 1)
    b_and_c = tl.sum(tl.load(x_weight + (RANK + bc[:, None]) * INNER + channel[None, :]) * x[None, :], 1)
    tl.store(bc_out + frame * 2 * STATE + bc, b_and_c)
    delta = tl.sum(tl.load(dt_weight + rank[:, None] * INNER + channel[None, :]) * low_rank[:, None], 0)
    delta += tl.load(dt_bias + channel)
    softplus = tl.maximum(delta, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(delta)))
    tl.store(delta_out + frame * INNER + channel, softplus)


@triton.jit
def _then(first_decay, first_value, decay, value):
    return first_decay * decay, first_value * decay + value


@triton.jit
def mamba_scan(
    xz, x_in, delta_in, bc_in, a_weight, d_weight, target,
    WINDOW: tl.constexpr, INNER: tl.constexpr, STATE: tl.constexpr, STRIDE: tl.constexpr,
    TIMES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The selective scan and its gate, over blocks of (TIMES, CHANNELS, STATE)."""
    step = tl.arange(0, TIMES)[:, None, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :, None]
    state = tl.arange(0, STATE)[None, None, :]
    a, d = tl.load(a_weight + channel * STATE + state), tl.load(d_weight + channel)
    carried = tl.zeros((1, CHANNELS, STATE), tl.float32)
    for done in range(0, WINDOW, TIMES):
        frame = tl.program_id(0) * WINDOW + tl.minimum(done + step, WINDOW - 1)
        x, delta = tl.load(x_in + frame * INNER + channel), tl.load(delta_in + frame * INNER + channel)
        b, c = tl.load(bc_in + frame * 2 * STATE + state), tl.load(bc_in + (frame * 2 + 1) * STATE + state)
        z = tl.load(xz + (frame * 2 + 1) * INNER + channel)
        decay, h = tl.associative_scan((tl.exp(delta * a), delta * x * b), 0, _then)
        h += decay * carried
        y = (tl.sum(h * c, 2, keep_dims=True) + d * x) * z * _sigmoid(z)
        tl.store(target + frame * STRIDE + channel, y, done + step < WINDOW)
        carried = tl.sum(tl.where(step == TIMES - 1, h, 0.0), 0, keep_dims=True)


@triton.jit(do_not_specialize=["count"])
def decode(
    hidden, weight, bias, logits, positions, count,
    HIDDEN: tl.constexpr, BINS: tl.constexpr, ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Both heads' last layer, then x, y and confidence. `hidden` is (count, 2, HIDDEN).

    `weight` is (2, HIDDEN, 2, BINS): for each head, the logits and then the smoothed logits, since the
    confidence's average pool is linear. `bias` is (2, 2, BINS), and -inf in the bins that do not exist.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column, depth = tl.arange(0, BINS)[None, :], tl.arange(0, BLOCK_DEPTH)
    confidence = tl.zeros((ROWS,), tl.float32)
    for head in tl.static_range(2):
        raw = tl.zeros((ROWS, BINS), tl.float32)
        smooth = tl.zeros((ROWS, BINS), tl.float32)
        for done in range(0, HIDDEN, BLOCK_DEPTH):
            x = tl.load(
                hidden + (tl.minimum(row, count - 1)[:, None] * 2 + head) * HIDDEN + done + depth[None, :]
            )
            weights = weight + (head * HIDDEN + done + depth[:, None]) * 2 * BINS + column
            raw, smooth = tl.dot(x, tl.load(weights), raw), tl.dot(x, tl.load(weights + BINS), smooth)
        raw += tl.load(bias + head * 2 * BINS + column)
        smooth += tl.load(bias + (head * 2 + 1) * BINS + column)
        tl.store(logits + (row[:, None] * 2 + head) * BINS + column, raw, row[:, None] < count)
        tl.store(positions + row * 3 + head, tl.argmax(raw, 1).to(tl.float32), row < count)
        confidence += 1.0 / tl.sum(tl.exp(smooth - tl.max(smooth, 1)[:, None]), 1)
    tl.store(positions + row * 3 + 2, confidence, row < count)
