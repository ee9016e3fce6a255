name: fastdeploy
_target_: engines.fastdeploy.FastDeploy
transfer: null  # ipc on one node at equal TP, else rdma
router: native
routing: random
