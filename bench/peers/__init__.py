"""The workloads in other systems. These files run in the peers' own environment."""
