"""The workloads of `python -m bench` by name, each with its number of steps and its peers.

The modules wide, recommender, sequences and finetune build the gradmesh jobs and their data.
`bench.peers` has the same models in the other systems.
"""

from functools import partial

from bench.workload import BY_HAND, Peer, Workload
from bench.workloads.finetune import finetune
from bench.workloads.recommender import recommender
from bench.workloads.sequences import bilstm, seq2seq
from bench.workloads.wide import wide

PYTORCH = (Peer("PyTorch"), Peer("DDP"))
COMPILED = Peer("PyTorch", is_compiled=True)
HAND, HAND_COMPILED = Peer(BY_HAND), Peer(BY_HAND, is_compiled=True)
KERAS = (Peer("Keras"), Peer("Keras", is_compiled=True))

# torch.compile takes neither sparse gradients nor LSTMs. Keras has no lazy Adam, FBGEMM has no Adam
# on a CPU, and Transformers has no models for TensorFlow.
WORKLOADS = {
    "wide": Workload(wide, 160, (*PYTORCH, COMPILED, HAND_COMPILED, *KERAS)),
    "wide-lazy": Workload(
        partial(wide, is_lazy=True), 160, (*PYTORCH, HAND, HAND_COMPILED), is_sparse=True
    ),
    "recommender": Workload(
        recommender,
        1000,
        (*PYTORCH, HAND, Peer("FBGEMM"), *KERAS),
        is_sparse=True,
    ),
    "bilstm": Workload(bilstm, 400, (*PYTORCH, *KERAS)),
    "seq2seq": Workload(seq2seq, 20, (*PYTORCH, *KERAS)),
    "finetune": Workload(finetune, 7, (*PYTORCH, COMPILED)),
}
