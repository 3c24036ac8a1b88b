# An autoscaling Ray cluster on AWS. docs/clusters.md takes you from here to compared runs.
# Replace each sg-REPLACE and ami-REPLACE, then run `ray up cluster.yaml` in this folder.
cluster_name: rayexp
max_workers: 20
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-cpu
  container_name: rayexp

head_node_type: head
available_node_types:
  # Jobs' drivers run here, and they alone write results. No worker is placed on it.
  head:
    max_workers: 0
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image ami-REPLACE
      # With no group of yours, Ray would make one that opens SSH to the world.
      SecurityGroupIds: &groups [sg-REPLACE]
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  cpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
  # On demand, since a lost PPO learner stops its run.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker:
      # mamba-ssm builds only with the major CUDA version that torch was built with.
      worker_image: rayproject/ray:2.61.0-py314-cu130
    worker_setup_commands:
      - pip install --constraint ~/rayexp/requirements.lock ~/rayexp setuptools wheel ninja
      - pip install --no-build-isolation --constraint ~/rayexp/requirements.lock mamba-ssm
      - &procgen >-
        sudo apt-get update && sudo apt-get install --yes libglib2.0-0 &&
        python -c "from rayexp.envs.procgen_setup import library; library()"
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk

file_mounts:
  ~/rayexp/rayexp: rayexp
  ~/rayexp/analysis: analysis
  ~/rayexp/custom_models: custom_models
  ~/rayexp/tuning: tuning
  ~/rayexp/pyproject.toml: pyproject.toml
  ~/rayexp/requirements.lock: requirements.lock
  ~/rayexp/README.md: README.md
rsync_exclude: ["**/__pycache__"]

setup_commands: []
worker_setup_commands:
  - &install pip install --constraint ~/rayexp/requirements.lock ~/rayexp boto3
  - *procgen
head_setup_commands:
  - *install
  - *procgen
  # A private bucket, which outlives the cluster. The head's default role may write to it.
  - >-
    python -c "import boto3;
    name = 'rayexp-us-west-2-' + boto3.client('sts').get_caller_identity()['Account'];
    s3 = boto3.client('s3', region_name='us-west-2');
    name in [bucket['Name'] for bucket in s3.list_buckets()['Buckets']] or s3.create_bucket(
    Bucket=name, CreateBucketConfiguration={'LocationConstraint': 'us-west-2'});
    print(name)" > ~/bucket

# MLflow and the dashboard listen on loopback. You reach them through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    setsid --fork flock --nonblock ~/mlflow.lock
    mlflow server --host 127.0.0.1 --port 5000 --backend-store-uri sqlite:///$HOME/mlflow.db
    --artifacts-destination s3://$(cat ~/bucket)/mlflow >> ~/mlflow.log 2>&1 < /dev/null
  - >-
    ulimit -n 65536;
    RAYEXP_RUNS=s3://$(cat ~/bucket)/runs MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
