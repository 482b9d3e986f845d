name: tdt-deploy latency gate
description: Fail a pull request that makes a TDTracker slower or its answers worse.

inputs:
  checkpoint:
    description: The checkpoint to export on each side. Paths are from the repository's root.
  engine:
    description: A committed .onnx or .engine file, in place of a checkpoint.
  recipe:
    description: How to export it. cpu (int8), cpu-openvino, cpu-arm, live, rtx4090, jetson-orin, or a recipe file.
    default: cpu
  data:
    description: Recordings to judge the answers on. Without them, simulated eyes.
  split:
    description: A list of the recordings in data to judge on.
  calib:
    description: Recordings to calibrate on, other than those judged on. Without them, simulated eyes.
  threshold:
    description: How much slower the head may be.
    default: 5%
  base:
    description: The commit to compare with.
    default: ${{ github.event.pull_request.base.sha || github.event.before }}
  flags:
    description: More flags for tdt-deploy compare, such as --max-loss 0.2 or --sensor 346x260 for data.
  export_flags:
    description: More flags for tdt-deploy export, such as --sensor 346x260 for the recordings in calib.
  extras:
    description: Extras of tdt-deploy to install, such as openvino or tensorrt.
  requirements:
    description: A pip requirements file. Each side then runs with the packages that its own copy pins.

outputs:
  verdict:
    description: pass, regression, not comparable or inconclusive. Empty if the base has no such file.
    value: ${{ steps.gate.outputs.verdict }}
  results:
    description: A folder with comparison.json and, after a failure, report.html.
    value: ${{ steps.gate.outputs.results }}

runs:
  using: composite
  steps:
    - id: gate
      shell: bash
      run: python3 "$GITHUB_ACTION_PATH/action/gate.py"
      env:
        TDT_INPUTS: ${{ toJSON(inputs) }}
        TDT_TORCH_INDEX: https://download.pytorch.org/whl/cpu  # exporting needs no CUDA build
