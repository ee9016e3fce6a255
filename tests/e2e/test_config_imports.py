import subprocess
import sys


def test_reading_a_config_needs_no_heavy_import():
    code = "import sys, orchestrator.config.sources; assert not {'numpy', 'pandas', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
