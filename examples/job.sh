#!/bin/sh
# Trains job.yaml on the cluster at RAY_ADDRESS, or at port 8265 here. Further words go to `train`:
#     examples/job.sh seed=1 --out s3://BUCKET/first
exec rayexp submit -- train "$(dirname "$0")/job.yaml" "$@"
