"""DenseNAS (Fang et al., 2020): blocks, α and β, the latency loss, and the two phases."""
