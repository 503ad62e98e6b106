"""examples/tour.ipynb runs on the CPU and shows what it says."""

import nbformat
from nbclient import NotebookClient
from toolchain import ROOT

TOUR = ROOT / "examples/tour.ipynb"


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_the_tour_is_stored_without_outputs():
    assert outputs_of(nbformat.read(TOUR, as_version=4)) == []


def test_the_tour_shows_its_pictures_and_tables_and_its_model_learns(monkeypatch, tmp_path):
    monkeypatch.setenv("CUSPEAR_DEVICE", "cpu")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Its threads spin when other tests hold the cores.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    for variable in "JUPYTER_DATA_DIR", "IPYTHONDIR":  # So that the user's kernels and settings play no part.
        monkeypatch.setenv(variable, str(tmp_path))
    notebook = nbformat.read(TOUR, as_version=4)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": ROOT}}).execute()

    outputs = outputs_of(notebook)
    shown = [kind for output in outputs for kind in output.get("data", {})]
    assert (shown.count("image/png"), shown.count("text/html")) == (4, 5)
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert printed == "CPU\nA hybrid looks nearby with a recurrence, and far away with attention.\n"
