"""The matrix methods in NumPy at double precision, from their papers, for one matrix.

Each takes the first weights and a sequence of gradients, and yields the weights after each.
"""

import numpy as np


def h(x):
    return x.conj().T


def orthogonalised(x):
    """Five standard Newton-Schulz steps, applied to the singular values directly."""
    u, s, vh = np.linalg.svd(x / (np.linalg.norm(x) + 1e-8), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ vh


def normuon(w, grads, rate, decay):
    """Algorithm 1 of Li et al."""
    m = v = 0
    for t, g in enumerate(grads, 1):
        m = 0.95 * m + 0.05 * g
        o = orthogonalised(m / (1 - 0.95**t))
        v = 0.95 * v + 0.05 * np.mean(abs(o) ** 2, axis=1, keepdims=True)
        o = o / (np.sqrt(v) + 1e-8)
        w = w - rate * decay * w - 0.2 * rate * np.sqrt(w.size) / np.linalg.norm(o) * o
        yield w


def authors_normuon(w, grads, rate, decay):
    """What Li et al.'s code does: a plain Nesterov step, and the norm of Muon's update."""
    m = v = 0
    for g in grads:
        m = 0.95 * m + 0.05 * g
        o = orthogonalised(0.95 * m + 0.05 * g)
        v = 0.95 * v + 0.05 * np.mean(o**2, axis=1, keepdims=True)
        n = o / (np.sqrt(v) + 1e-10)
        length = np.linalg.norm(o) * max(1, w.shape[0] / w.shape[1]) ** 0.5
        w = w - rate * (length * n / np.linalg.norm(n) + decay * w)
        yield w


def whitened_muon(w, grads, rate, decay):
    """With a symmetric root for the Cholesky factor, which must give the same step."""
    m = v = r = 0
    for t, g in enumerate(grads):
        m = 0.92 * m + 0.08 * g
        if t % 10 == 0:
            r = 0.7 * r + 0.3 * h(g) @ g
            values, vectors = np.linalg.eigh(r)
            root = vectors * (values / values.mean() + 0.6) ** -0.5 @ h(vectors)
        o = orthogonalised((0.76 * m + 0.24 * g) @ root) @ root
        v = 0.95 * v + 0.05 * np.mean(abs(o) ** 2, axis=1, keepdims=True)
        n = o / (np.sqrt(v) + 1e-8)
        now = rate[t] if np.ndim(rate) else rate
        w = w - now * (len(w) ** 0.5 * n / np.linalg.norm(n) + decay * w)
        yield w


def soap(w, grads, rate, decay, rotated=(True, True), shampoo_beta=0.95):
    """Algorithms 3 and 4 of Vyas et al., with eigenvectors kept in descending order."""
    m, v = np.zeros_like(w), np.zeros(w.shape)
    sums, q = [0, 0], [np.eye(n) for n in w.shape]
    for t, g in enumerate(grads):
        if t > 0:
            m = 0.95 * m + 0.05 * g
            v = 0.95 * v + 0.05 * abs(h(q[0]) @ g @ q[1]) ** 2
            n = h(q[0]) @ m @ q[1] / (1 - 0.95**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)
            w = w - rate * (q[0] @ n @ h(q[1]) + decay * w)
        for side in np.flatnonzero(rotated):
            sums[side] = shampoo_beta * sums[side] + (1 - shampoo_beta) * (g @ h(g), h(g) @ g)[side]
            if t == 0:
                q[side] = np.linalg.eigh(sums[side])[1][:, ::-1]
            elif t % 10 == 0:
                order = np.argsort(-np.diag(h(q[side]) @ sums[side] @ q[side]).real)
                q[side], v = np.linalg.qr(sums[side] @ q[side][:, order])[0], v.take(order, side)
        yield w


def shampoo(w, grads, rate, decay, graft="adam", whitened=(True, True)):
    """Shi et al.'s form: averaged statistics, filtered gradients and layer-wise grafting."""
    m = v = 0
    sums, roots = [0, 0], [np.eye(n) for n in w.shape]
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * abs(g) ** 2
        for side in np.flatnonzero(whitened):
            sums[side] = 0.999 * sums[side] + 0.001 * (g @ h(g), h(g) @ g)[side]
            if t % 10 == 1:
                u, s, _ = np.linalg.svd(sums[side] / (1 - 0.999**t))
                roots[side] = (u * np.maximum(s, 1e-6 * s[0]) ** (-0.5 / sum(whitened))) @ h(u)
        m_hat = m / (1 - 0.9**t)
        p = roots[0] @ m_hat @ roots[1]
        a = {"adam": m_hat / (np.sqrt(v / (1 - 0.999**t)) + 1e-8), "sgd": m_hat, None: p}[graft]
        w = w - rate * (np.linalg.norm(a) / np.linalg.norm(p) * p + decay * w)
        yield w
