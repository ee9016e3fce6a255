# One GPU of a GB300 NVL72 rack. Rates are the data sheet's, without sparsity; links are per direction.
name: gb300
matches: NVIDIA GB300
memory_gib: 276.5
capability: 10.3
multi_node_nvlink: true
bf16_tflops: 2500
fp8_tflops: 5000
fp4_tflops: 15000
memory_gb_s: 8000
link_gb_s: 900
network_gb_s: 900 # NVLink joins the nodes of a rack
gpus_per_node: 4
