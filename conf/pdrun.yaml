# Not named config.yaml, so that another Hydra project's conf/ in the working directory cannot replace it.
defaults:
  - schema
  - _self_
  - topology: 1p1d
  - model: llama8b
  - engine: auto
  - hardware: auto
  - launcher: local
  - workload: auto
  - load: auto
  - slo: chat
  - experiment: null

hydra:
  help:
    app_name: pdrun
    template: |
      pdrun launches a prefill/decode deployment, sweeps the load, and reports TTFT and TPOT.

      == Commands ==
      pdrun [key=value ...]       launch, sweep, tear down, report
      pdrun -m key=a,b ...        one run per combination, and a comparison report
      pdrun serve [key=value ...] launch and stay up; prints the OpenAI-compatible URL
      pdrun report DIR... [slo.ttft_ms=500] [out=DIR]   rebuild, compare or re-score runs

      == Examples ==
      pdrun topology=2p1d model=llama8b
      pdrun -m topology=1p1d,2p1d,3agg workload.isl=3000 'load.concurrency=[1,8,64]'
      pdrun topology=2p-tp2_1d-tp4 model=llama70b_fp8 engine=vllm hardware=h100 dry_run=true
      pdrun endpoint=http://127.0.0.1:8000 gpus=4

      == Configuration groups ==
      Choose with group=option. Your own files in ./conf/<group>/ or --config-dir are options too.
      A topology needs no file: any <x>p<y>d or <n>agg works, with -tp, -pp, -dp and -ep per role.

      $APP_CONFIG_GROUPS
      == Keys ==
      `pdrun --cfg job` prints every key with the value that a run here would use. The common ones:
      topology.{prefill,decode,agg}.{tp,gpu_memory_utilization,max_num_seqs,args,env}
      model.{path,max_len,kv_dtype,quantization,dummy_weights}   engine.python
      workload.{isl,isl_cached,osl,api}   load.{concurrency,requests_per_user}
      slo.{ttft_ms,tpot_ms,attainment}   launcher.visible_devices   dry_run   out

      Exit status: 0 done; 1 the run failed; 2 bad input; 3 a point failed its audit; 128+N on signal N.
      Use --hydra-help for Hydra's own flags, tab completion among them.
