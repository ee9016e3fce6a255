"""A shell whose locale has only ASCII."""

from tests.rigs.load.scripted_server import scripted_server

ASCII_ONLY = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_a_folder_with_other_letters_in_its_name_gets_its_results(pdrun, tmp_path):
    with scripted_server() as server:
        load = ("workload.isl=8", "workload.osl=1", "load.concurrency=1", "load.requests=1")
        run = pdrun.run(f"endpoint={server.url}", *load, "out=résultat", env=ASCII_ONLY)
    assert (run.json("run.json")["status"], (tmp_path / "résultat/report.html").is_file()) == ("done", True)
