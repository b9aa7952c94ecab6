"""Kernels written in `te` with no schedule, against the plain loops under `gcc -O3 -march=native`.

A ratio is the C code's time over tensorkiln's, so above 1 tensorkiln is faster. The C code runs on
one thread, with its arrays allocated beforehand; tensorkiln allocates its result in each call.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peers

import tensorkiln as kiln
from tensorkiln import te

IMAGE, LETTERS, GRID, STEPS = 2048, 4096, 2048, 50

LOOPS = r"""
#define EACH(n) for (int y = 0; y < (n); y++) for (int x = 0; x < (n); x++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define BOX(p) (p[y][x] + p[y][x+1] + p[y][x+2] + p[y+1][x] + p[y+1][x+1] + p[y+1][x+2] \
    + p[y+2][x] + p[y+2][x+1] + p[y+2][x+2])
enum { G = IMAGE - 2, R = IMAGE - 4 };
static float gx[G][G], gy[G][G], xx[G][G], yy[G][G], xy[G][G];

void harris(float p[restrict IMAGE][IMAGE], float out[restrict R][R]) {
  EACH(G) {
    gx[y][x] = (p[y][x+2] - p[y][x] + 2 * (p[y+1][x+2] - p[y+1][x]) + p[y+2][x+2] - p[y+2][x]) / 12;
    gy[y][x] = (p[y+2][x] - p[y][x] + 2 * (p[y+2][x+1] - p[y][x+1]) + p[y+2][x+2] - p[y][x+2]) / 12;
  }
  EACH(G) {
    xx[y][x] = gx[y][x] * gx[y][x];
    yy[y][x] = gy[y][x] * gy[y][x];
    xy[y][x] = gx[y][x] * gy[y][x];
  }
  EACH(R) {
    float a = BOX(xx), b = BOX(yy), c = BOX(xy);
    out[y][x] = a * b - c * c - 0.04f * (a + b) * (a + b);
  }
}

void edit_table(const int *restrict a, const int *restrict b, int d[restrict][LETTERS + 1]) {
  for (int j = 0; j <= LETTERS; j++) d[0][j] = j;
  for (int i = 1; i <= LETTERS; i++) {
    d[i][0] = i;
    for (int j = 1; j <= LETTERS; j++)
      d[i][j] = MIN(MIN(d[i-1][j], d[i][j-1]) + 1, d[i-1][j-1] + (a[i-1] != b[j-1]));
  }
}

void edit_distance(const int *restrict a, const int *restrict b, int *restrict out) {
  static int d[2][LETTERS + 1];
  for (int j = 0; j <= LETTERS; j++) d[0][j] = j;
  for (int i = 1; i <= LETTERS; i++) {
    int *restrict now = d[i % 2], *restrict old = d[1 - i % 2];
    now[0] = i;
    for (int j = 1; j <= LETTERS; j++)
      now[j] = MIN(MIN(old[j], now[j-1]) + 1, old[j-1] + (a[i-1] != b[j-1]));
  }
  *out = d[LETTERS % 2][LETTERS];
}

static void sweep(float u[restrict GRID][GRID], float v[restrict GRID][GRID]) {
  for (int i = 1; i < GRID - 1; i++)
    for (int j = 1; j < GRID - 1; j++)
      v[i][j] = 0.2f * (u[i][j] + u[i-1][j] + u[i+1][j] + u[i][j-1] + u[i][j+1]);
}

void jacobi(float start[restrict GRID][GRID], float out[restrict GRID][GRID]) {
  static float other[GRID][GRID];
  EACH(GRID) out[y][x] = other[y][x] = start[y][x];
  for (int t = 0; t < STEPS; t += 2) sweep(out, other), sweep(other, out);
}
"""


def harris():
    p, inner, size = te.placeholder((IMAGE, IMAGE)), (IMAGE - 2,) * 2, (IMAGE - 4,) * 2

    def sobel(read):
        return (
            read(0, 2) - read(0, 0) + 2 * (read(1, 2) - read(1, 0)) + read(2, 2) - read(2, 0)
        ) / 12

    gx = te.compute(inner, lambda y, x: sobel(lambda a, b: p[y + a, x + b]))
    gy = te.compute(inner, lambda y, x: sobel(lambda a, b: p[y + b, x + a]))

    def box(u, v):
        product = te.compute(inner, lambda y, x: u[y, x] * v[y, x])
        r, s = te.reduce_axis(3), te.reduce_axis(3)
        return te.compute(size, lambda y, x: te.sum(product[y + r, x + s], axis=[r, s]))

    xx, yy, xy = box(gx, gx), box(gy, gy), box(gx, gy)

    def response(y, x):
        a, b, c = xx[y, x], yy[y, x], xy[y, x]
        return a * b - c * c - 0.04 * (a + b) * (a + b)

    return [p], te.compute(size, response)


def edit_table():
    a, b = (te.placeholder((LETTERS,), "int32") for _ in range(2))

    def cost(d, i, j):
        differ = (a[i - 1] != b[j - 1]).astype("int32")
        best = te.minimum(te.minimum(d[i - 1, j], d[i, j - 1]) + 1, d[i - 1, j - 1] + differ)
        return te.where((i == 0) | (j == 0), (i + j).astype("int32"), best)

    return [a, b], te.recurrence((LETTERS + 1,) * 2, cost, "int32")


def edit_distance():
    inputs, table = edit_table()
    return inputs, te.compute((), lambda: table[LETTERS, LETTERS])


def jacobi():
    start = te.placeholder((GRID, GRID))

    def step(u, t, i, j):
        inside = (i > 0) & (i < GRID - 1) & (j > 0) & (j < GRID - 1)
        around = [u[t - 1, i + a, j + b] for a, b in ((-1, 0), (1, 0), (0, -1), (0, 1))]
        return te.where((t > 0) & inside, 0.2 * sum(around, u[t - 1, i, j]), start[i, j])

    u = te.recurrence((STEPS + 1, GRID, GRID), step, "float32")
    return [start], te.compute((GRID, GRID), lambda i, j: u[STEPS, i, j])


def measure(define, library: ctypes.CDLL, threads: int, rounds: int) -> bool:
    inputs, output = define()
    numbers = np.random.default_rng(0)
    arrays = [(numbers.random(x.shape) * 4).astype(x.dtype) for x in inputs]
    kernel, result = (
        kiln.build(inputs, output, threads=threads),
        np.zeros(output.shape, output.dtype),
    )
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (*arrays, result)]
    calls = {
        "kiln": lambda: kernel(*arrays),
        "gcc": lambda: getattr(library, define.__name__)(*pointers),
    }
    times = peers.race(calls, rounds, turn_seconds=0.25)
    error = peers.relative_error([np.atleast_1d(kernel(*arrays))], [np.atleast_1d(result)])
    figures = (
        f"{times['kiln'] * 1e3:14.2f}{times['gcc'] * 1e3:10.2f}{times['gcc'] / times['kiln']:8.2f}"
    )
    print(f"{define.__name__:14}{figures}{error:10.1e}", flush=True)
    return error <= peers.TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="run the cases whose name holds this")
    parser.add_argument("--threads", type=int, default=2, help="for tensorkiln (default: 2)")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each (default: 7)")
    options = parser.parse_args()
    sizes = {"IMAGE": IMAGE, "LETTERS": LETTERS, "GRID": GRID, "STEPS": STEPS}
    with tempfile.TemporaryDirectory() as folder:
        path, flags = Path(folder, "loops.so"), [f"-D{name}={n}" for name, n in sizes.items()]
        command = [
            "gcc",
            "-O3",
            "-march=native",
            "-shared",
            "-fPIC",
            *flags,
            "-xc",
            "-",
            "-o",
            path,
        ]
        subprocess.run(command, input=LOOPS, text=True, check=True)
        library = ctypes.CDLL(str(path))
    print(f"{'case':14}{'tensorkiln ms':>14}{'gcc ms':>10}{'ratio':>8}{'error':>10}")
    cases = [
        case
        for case in (harris, edit_distance, edit_table, jacobi)
        if options.filter in case.__name__
    ]
    right = [measure(case, library, options.threads, options.rounds) for case in cases]
    if not all(right):
        sys.exit("error: some results are wrong")


if __name__ == "__main__":
    main()
