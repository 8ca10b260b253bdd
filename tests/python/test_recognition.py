"""Which of TE's releases the layer takes for its own, from their real source."""

import shutil

import pytest

from te_overlap._layer import recognition


def test_every_release_is_recognised(te_python):
    assert recognition.difference(te_python) is None


def test_the_linears_serve_only_the_source_of_one_release(te_python, request):
    is_served = request.node.callspec.params["te_python"] == "2.21.0"
    assert recognition.has_known_linears(te_python) == is_served


@pytest.mark.parametrize("te_python", ["2.21.0"], indirect=True)
@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("linear.py", "self.ub_name = ", "self.ub_extra = 1; self.ub_name = ", "ub_extra"),
        ("layernorm_linear.py", "ub_bulk_wgrad", "bulk_wgrad", "ub_bulk_wgrad"),
        ("base.py", "    process_group,\n)", "    process_group, stream,\n)", "fill_userbuffers"),
        ("layernorm_mlp.py", "fc1_weight_requires_grad and", "True and", "fc1_weight"),
    ],
)
def test_a_change_that_matters_is_named(te_python, tmp_path, file, old, new, named):
    altered = shutil.copytree(te_python, tmp_path / "pytorch")
    path = altered / "module" / file
    path.write_text(path.read_text().replace(old, new))
    difference = recognition.difference(altered)
    assert file in difference and named in difference
    assert recognition.has_known_linears(altered) == (file == "base.py")


def test_a_te_without_source_is_not_recognised(tmp_path):
    assert "cannot be read" in recognition.difference(tmp_path)
