"""A real Slurm of three nodes with eight stand-in GPUs each. Every host has its own name and network."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.rigs.command import ROOT, Pdrun, wait_until
from tests.rigs.small_disk import small_disks

SCRIPT = ROOT / "tests/rigs/slurm-cluster"
NO_SLURM = "needs root and Slurm: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2"


class Cluster:
    def __init__(self, folder, disks):
        self.login, self.disks = (SCRIPT, "exec", folder), disks
        self.held = []

    def run(self, *argv, on="login", check=True):
        result = subprocess.run([*self.login, "--on", on, *map(str, argv)], capture_output=True, text=True, timeout=90)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def controller(self):
        return psutil.Process(int(Path(self.login[2], "state/slurmctld.pid").read_text()))

    def hold(self, *options):
        """Another job, which keeps these resources until it is cancelled, or the test ends."""
        self.held.append(self.run("sbatch", "--parsable", "--output=/dev/null", *options, "--wrap=sleep 600"))
        wait_until(lambda: self.job(self.held[-1], "State") == "RUNNING")
        return self.held[-1]

    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").split()

    def job(self, job_id, field):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={field}:")


@contextlib.contextmanager
def running_cluster():
    # A short path, for its sockets.
    with small_disks() as disks, tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        subprocess.run([SCRIPT, "up", folder, "--nodes", "3"], check=True)
        try:
            yield Cluster(folder, disks)
        finally:
            subprocess.run([SCRIPT, "down", folder], check=True)


class SlurmPdrun(Pdrun):
    """Runs pdrun on the login node. Also fails the test if it left a job."""

    def __init__(self, cwd, cluster):
        super().__init__(cwd, prefix=cluster.login)
        self.cluster, self._jobs_before = cluster, set(cluster.jobs())

    def new_jobs(self):
        return set(self.cluster.jobs()) - self._jobs_before

    def __exit__(self, *error):
        try:
            self.interrupt_all()
            while self.cluster.held:
                self.cluster.run("scancel", self.cluster.held.pop(), check=False)
            wait_until(lambda: not self.new_jobs(), 0 if error[0] else 15)
        finally:
            if left := self.new_jobs():
                self.cluster.run("scancel", *left)
                wait_until(lambda: not self.new_jobs())
            super().__exit__(*error)
