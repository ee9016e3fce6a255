# short on a CPU, else standard.
{}
