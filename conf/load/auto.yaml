# full on GPUs and endpoints, quick on the simulator, minimal on a CPU.
{}
