"""A real UM-Bridge server, which these tests start on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse.ops.black_box.solver import SolverProtocolError, SolverUnreachableError
from tests.support import assert_mean, assert_moments, mark_slow_except, sample_step

SERVER = """
import functools, sys, umbridge
from aiohttp import web

class Scaled(umbridge.Model):
    def get_input_sizes(self, config): return [2, 1]
    def get_output_sizes(self, config): return [2]
    def supports_evaluate(self): return True
    def supports_gradient(self): return True
    def supports_apply_jacobian(self): return True
    def __call__(self, x, config): return [[config["gain"] * u + x[1][0] for u in x[0]]]
    def gradient(self, out, wrt, x, c, config):
        return [sum(c)] if wrt else [config["gain"] * value for value in c]
    def apply_jacobian(self, out, wrt, x, v, config):
        return v * 2 if wrt else [config["gain"] * value for value in v]

class Bounded(umbridge.Model):
    def get_input_sizes(self, config): return [1]
    def get_output_sizes(self, config): return [1]
    def supports_evaluate(self): return self.name != "unsupported"
    def supports_gradient(self): return True
    def __call__(self, x, config):
        return [[float(config["token"]) if x[0][0] > 1 else 0.0] * config.get("size", 1)]
    def gradient(self, out, wrt, x, c, config): return [float(config["token"])]

web.run_app = functools.partial(web.run_app, host="127.0.0.1")
models = [Scaled("scaled"), Bounded("bounded"), Bounded("unsupported")]
umbridge.serve_models(models, int(sys.argv[1]))
"""


@contextmanager
def start_server():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with subprocess.Popen([sys.executable, "-c", SERVER, str(port)]) as process:
        for _ in range(300):
            with socket.socket() as client:
                if not client.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        try:
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server():
    with start_server() as started:
        yield started


@pytest.fixture
def disposable_server():
    with start_server() as started:
        yield started


def build_model(url, **options):
    op = pmi.ForwardModel.from_umbridge(url, "scaled", {"gain": 3.0}, **options)
    with pm.Model() as model:
        pm.Normal("y", op(pm.Normal("u", shape=2), np.ones(1)), observed=[4.0, 4.0])
    return model, op


def test_values_and_derivatives_come_from_the_server(server):
    model, op = build_model(server[1])
    op.check_gradient([0.3, 0.4], [2.0])
    with model:
        idata = sample_step(pmi.PCN(reference=pmi.laplace(1), thin=1), draws=300, tune=0)
    assert_moments(idata.posterior["u"], 0.9, 0.1)


def test_lost_connection_overrides_fails_on(disposable_server):
    process, url = disposable_server
    model, _ = build_model(url, fails_on=Exception)

    def stop_server(draw, **_):
        if draw.draw_idx == 3:
            process.kill()
            process.wait()

    with model, pytest.raises(SolverUnreachableError, match=url):
        sample_step(pmi.PCN(reference="prior"), callback=stop_server)


def test_infinite_input_gives_nan_without_connection_error(server):
    solver, inputs = build_model(server[1])[1].solver, [np.array([np.inf, 0.0]), np.ones(1)]
    gradients = [np.zeros(2), np.zeros(1)]
    solver.pull_back(*inputs, np.ones(2), *gradients)
    assert np.isnan([*solver.compute_flat_value(inputs), *np.concatenate(gradients)]).all()


@pytest.mark.parametrize("token", ["nan", "inf", "-inf"])
def test_non_finite_reply_is_read(server, token):
    solver = pmi.ForwardModel.from_umbridge(server[1], "bounded", {"token": token}).solver
    solver.pull_back(np.zeros(1), np.ones(1), gradient := np.zeros(1))
    np.testing.assert_equal(
        [*solver.compute_flat_value([np.full(1, 2.0)]), *gradient], [float(token)] * 2
    )


@pytest.mark.parametrize("token", mark_slow_except(["nan", "inf", "-inf"], quick=["nan"]))
def test_non_finite_reply_rejects_the_proposal(server, token):
    op = pmi.ForwardModel.from_umbridge(server[1], "bounded", {"token": token})
    with pm.Model():
        pm.Normal("y", op(pm.Normal("u", shape=1)), observed=[0.0])
        idata = sample_step(pmi.PCN(reference="prior", beta=1.0, thin=1), draws=250, tune=0)
    assert idata.posterior["u"].max() <= 1
    assert_mean(idata.posterior["u"], -0.2876)  # the standard normal, truncated at 1


@pytest.mark.parametrize(
    ("name", "config", "input_size", "message"),
    [
        ("bounded", {}, 3, r"sizes \[1\], but got \[3\]"),
        ("bounded", {"size": 2}, 1, "InvalidOutput"),
        ("unsupported", {}, 1, "not supported"),
    ],
)
def test_protocol_error_overrides_fails_on(server, name, config, input_size, message):
    op = pmi.ForwardModel.from_umbridge(server[1], name, config, fails_on=Exception)
    with pytest.raises(SolverProtocolError, match=message):
        op.solver.compute_flat_value([np.zeros(input_size)])


def test_server_exception_overrides_fails_on(server):
    op = pmi.ForwardModel.from_umbridge(server[1], "bounded", {"token": "?"}, fails_on=Exception)
    with pytest.raises(SolverUnreachableError):
        op.solver.compute_flat_value([np.full(1, 2.0)])


def test_model_error_is_a_failure_with_fails_on(server, monkeypatch):
    op = pmi.ForwardModel.from_umbridge(server[1], "bounded", fails_on=Exception)
    reply = {"error": {"type": "Diverged", "message": "no solution"}}
    monkeypatch.setattr("requests.Response.json", lambda _: reply)
    assert np.isnan(op.solver.compute_flat_value([np.zeros(1)])).all()
