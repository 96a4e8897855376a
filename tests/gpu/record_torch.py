"""Saves what torch's allocator does on a card, with torch's own figures, for the tests that have no GPU.

python tests/gpu/record_torch.py tests/data/torch-segments.json
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python tests/gpu/record_torch.py tests/data/torch-expandable.json
"""

import json
import sys
from pathlib import Path

import torch

ACTIONS = ("segment_alloc", "segment_free", "segment_map", "segment_unmap", "alloc", "free_requested")

torch.cuda.init()
torch.cuda.memory._record_memory_history(context=None)
model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 8)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for batch in (64, 4096, 1000):
    model(torch.ones(batch, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.empty_cache()

stats, (trace,) = torch.cuda.memory_stats(), torch.cuda.memory._snapshot()["device_traces"][:1]
recording = {
    "peak": stats["requested_bytes.all.peak"],
    "reserved_peak": stats["reserved_bytes.all.peak"],
    "left": stats["requested_bytes.all.current"],
    "events": [[each["action"], each["addr"], each["size"]] for each in trace if each["action"] in ACTIONS],
}
Path(sys.argv[1]).write_text(json.dumps(recording, separators=(",", ":")) + "\n")
