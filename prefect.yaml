# Written by `python -m ehrpipe.flows.project`. Copy it to change schedules or parameters.
# `prefect deploy --all` reads EHRPIPE_DATA, EHRPIPE_OUT and, if set, EHRPIPE_CONFIG and EHRPIPE_TO.
# Each is an absolute path, as the workers see it, or a URL with no password.
# Times are in UTC.
name: ehrpipe
pull:
- prefect.deployments.steps.set_working_directory:
    directory: /
deployments:
- name: nightly
  entrypoint: ehrpipe.flows.pipelines.night
  work_pool:
    name: cpu
  schedules:
  - cron: 0 5 * * *
    timezone: UTC
    active: true
  parameters:
    data: '{{ $EHRPIPE_DATA }}'
    config: '{{ $EHRPIPE_CONFIG }}'
    model: '{{ $EHRPIPE_OUT }}'
    folder: '{{ $EHRPIPE_OUT }}/worklists'
    to: '{{ $EHRPIPE_TO }}'
    wait_seconds: 21600
- name: weekly
  entrypoint: ehrpipe.flows.pipelines.pipeline
  work_pool:
    name: cpu
  schedules:
  - cron: 0 2 * * 0
    timezone: UTC
    active: true
  parameters:
    data: '{{ $EHRPIPE_DATA }}'
    config: '{{ $EHRPIPE_CONFIG }}'
    out: '{{ $EHRPIPE_OUT }}'
    wait_seconds: 21600
- name: weekly
  entrypoint: ehrpipe.flows.pipelines.monitor
  work_pool:
    name: cpu
  schedules:
  - cron: 0 6 * * 6
    timezone: UTC
    active: true
  parameters:
    data: '{{ $EHRPIPE_DATA }}'
    config: '{{ $EHRPIPE_CONFIG }}'
    model: '{{ $EHRPIPE_OUT }}'
    out: '{{ $EHRPIPE_OUT }}/monitor'
    wait_seconds: 21600
- name: gpu
  entrypoint: ehrpipe.flows.pipelines.train
  work_pool:
    name: gpu
  schedules: []
  parameters:
    out: '{{ $EHRPIPE_OUT }}'
    wait_seconds: 21600
- name: gpu
  entrypoint: ehrpipe.flows.pipelines.pretrain
  work_pool:
    name: gpu
  schedules: []
  parameters:
    out: '{{ $EHRPIPE_OUT }}'
    wait_seconds: 21600
- name: on-demand
  entrypoint: ehrpipe.flows.pipelines.validate
  work_pool:
    name: cpu
  schedules: []
  parameters:
    data: '{{ $EHRPIPE_DATA }}'
    config: '{{ $EHRPIPE_CONFIG }}'
    out: '{{ $EHRPIPE_OUT }}'
    wait_seconds: 21600
- name: nightly
  entrypoint: ehrpipe.flows.pipelines.prepare
  work_pool:
    name: cpu
  schedules:
  - cron: 0 1 * * *
    timezone: UTC
    active: false
  parameters:
    data: '{{ $EHRPIPE_DATA }}'
    config: '{{ $EHRPIPE_CONFIG }}'
    out: '{{ $EHRPIPE_OUT }}'
    wait_seconds: 21600
- name: nightly
  entrypoint: ehrpipe.flows.pipelines.score
  work_pool:
    name: cpu
  schedules:
  - cron: 0 5 * * *
    timezone: UTC
    active: false
  parameters:
    data: '{{ $EHRPIPE_DATA }}'
    config: '{{ $EHRPIPE_CONFIG }}'
    model: '{{ $EHRPIPE_OUT }}'
    to: '{{ $EHRPIPE_OUT }}/scores.parquet'
    wait_seconds: 21600
- name: nightly
  entrypoint: ehrpipe.flows.pipelines.worklist
  work_pool:
    name: cpu
  schedules:
  - cron: 30 5 * * *
    timezone: UTC
    active: false
  parameters:
    data: '{{ $EHRPIPE_DATA }}'
    config: '{{ $EHRPIPE_CONFIG }}'
    model: '{{ $EHRPIPE_OUT }}'
    folder: '{{ $EHRPIPE_OUT }}/worklists'
    wait_seconds: 21600
