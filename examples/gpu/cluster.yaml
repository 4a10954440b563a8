# An AWS cluster whose head has no GPU, and whose GPU nodes come and go with the model replicas.
# Build examples/gpu/Dockerfile, push it to ECR, and put your account's id in the two places below. Make an instance
# profile named endstop, which may pull from ECR, start and stop instances, pass its own role and call ssm:GetParameters.
# Then, from the repository's root:
#   ray up examples/gpu/cluster.yaml
#   ray exec examples/gpu/cluster.yaml 'serve deploy /etc/endstop/serve_config.yaml'
cluster_name: endstop
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: ACCOUNT.dkr.ecr.us-west-2.amazonaws.com/endstop:0.1.0
  container_name: endstop
  head_run_options: [--env, ENDSTOP_API_KEY=]  # fill in a key, or the server will not start

file_mounts:
  /etc/endstop/serve_config.yaml: examples/gpu/serve_config.yaml

# These run on each node's host, before it pulls the image.
initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2
    | docker login --username AWS --password-stdin ACCOUNT.dkr.ecr.us-west-2.amazonaws.com

setup_commands: []
head_setup_commands:
  - python3 -m pip install boto3  # for the autoscaler

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.2xlarge
      # It has Docker, the NVIDIA driver and the AWS CLI. Ray's default is Ubuntu 18.04, whose driver is too old.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: &profile {Name: endstop}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}
  l4:
    min_workers: 0
    max_workers: 4
    resources: {"GPU": 1, "accelerator_type:L4": 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk
  l40s:
    min_workers: 0
    max_workers: 4
    resources: {"GPU": 4, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk
