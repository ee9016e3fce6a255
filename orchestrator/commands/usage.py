"""The --help of the commands that take a config."""

COMMAND_HELP = {
    "serve": """pdrun serve [key=value ...]

Launches the deployment, prints its OpenAI-compatible URL, and stays up until Ctrl-C or `pdrun stop DIR`.

pdrun serve topology=2p1d model=llama8b
pdrun serve launcher=slurm launcher.detach=true topology=1p-tp4_1d-tp4 model=llama70b
pdrun serve --from=DIR        the deployment of an earlier run
pdrun endpoint=DIR            sweeps it from another shell, with the audits of a launch""",
    "predict": """pdrun predict [key=value ...]

Predicts the sweep in virtual time, and writes the same run folder and report. It needs no GPU and starts no process.

pdrun predict topology=2p1d model=qwen32b hardware=h200 workload=rag
pdrun predict -m topology=4agg,3p1d,2p2d load.search=true""",
    "plan": """pdrun plan gpus=N [key=value ...]

Ranks the topologies that fit N GPUs by prediction, measures the best, and says whether disaggregation pays.

pdrun plan gpus=8 model=qwen32b hardware=h200 dry_run=true      only predicts
pdrun plan gpus=8 model=qwen32b workload.trace=trace.csv slo.ttft_ms=2000 slo.tpot_ms=25
`pdrun plan --cfg job -p plan` prints its own keys.""",
    "doctor": """pdrun doctor [key=value ...]

Checks this machine or cluster for that config, and measures its hardware.

pdrun doctor topology=2p1d model=llama8b
pdrun doctor launcher=slurm launcher.partition=gpu
`pdrun doctor --cfg job -p doctor` prints its own keys.""",
}
SHARED_HELP = "It takes the groups and keys that `pdrun --help` lists."
