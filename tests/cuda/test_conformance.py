"""Every registered policy on the CUDA kernels."""

import pytest

import zoo
from tests import conformance

QUICK = ("gemma2", "olmo2")  # each new form of a kernel has to be compiled


@pytest.mark.parametrize(
    "case", [c if c in QUICK else pytest.param(c, marks=pytest.mark.slow) for c in conformance.CASES]
)
def test_inference_and_gradients(cuda, tells_of_captures, case):
    report = zoo.report(conformance.check_inference(case, cuda.gpu.device, searches=[{}])[1])
    assert (report.backend, report.graph) == ("cuda", True)
    assert zoo.report(conformance.check_gradients(case, cuda.gpu.device)).backend == "cuda"
