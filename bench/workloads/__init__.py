"""The workloads of `python -m bench` by name, each with its number of steps and its peers.

The modules of this package build the gradmesh jobs and their data.
`bench.peers` has the same models in the other systems.
"""

from functools import partial

from bench.steps.workloads import clicks, decoder, encoder, images, tabular
from bench.workload import BY_HAND, UNPADDED, Peer, Workload
from bench.workloads.exported import exported
from bench.workloads.finetune import finetune
from bench.workloads.recommender import recommender
from bench.workloads.sequences import bilstm, seq2seq
from bench.workloads.wide import wide

PYTORCH = (Peer("PyTorch"), Peer("DDP"))
COMPILED = Peer("PyTorch", is_compiled=True)
HAND, HAND_COMPILED = Peer(BY_HAND), Peer(BY_HAND, is_compiled=True)
# DDP would weigh each rank's texts alike, whatever their tokens, and use local batch statistics.
ONE_PROCESS = (Peer("PyTorch"), COMPILED)
DECODERS = (*ONE_PROCESS, Peer(UNPADDED))
FBGEMM = (Peer("FBGEMM"), Peer("FBGEMM", is_compiled=True))
KERAS = (Peer("Keras"), Peer("Keras", is_compiled=True))

# torch.compile takes neither sparse gradients nor LSTMs. Keras has no lazy Adam, FBGEMM has no Adam
# on a CPU, and Transformers has no models for TensorFlow.
WORKLOADS = {
    "decoder": Workload(exported(decoder), 8, DECODERS, is_uneven=True),
    "decoder-bfloat16": Workload(exported(decoder, "mixed_bfloat16"), 8, DECODERS, is_uneven=True),
    "decoder-even": Workload(exported(decoder, is_uneven=False), 8, DECODERS),
    "encoder": Workload(exported(encoder), 16, (*PYTORCH, COMPILED), is_uneven=True),
    "encoder-even": Workload(exported(encoder, is_uneven=False), 15, (*PYTORCH, COMPILED)),
    "images": Workload(exported(images), 20, ONE_PROCESS),
    "tabular": Workload(exported(tabular), 4000, ONE_PROCESS, has_short_steps=True),
    "clicks": Workload(exported(clicks), 200, (*PYTORCH, *FBGEMM), has_short_steps=True),
    "wide": Workload(wide, 160, (*PYTORCH, COMPILED, HAND_COMPILED, *KERAS)),
    "wide-lazy": Workload(
        partial(wide, is_lazy=True), 160, (*PYTORCH, HAND, HAND_COMPILED), has_short_steps=True
    ),
    "recommender": Workload(
        recommender,
        1000,
        (*PYTORCH, HAND, Peer("FBGEMM"), *KERAS),
        has_short_steps=True,
    ),
    "bilstm": Workload(bilstm, 400, (*PYTORCH, *KERAS)),
    "seq2seq": Workload(seq2seq, 20, (*PYTORCH, *KERAS)),
    "finetune": Workload(finetune, 7, (*PYTORCH, COMPILED)),
}
