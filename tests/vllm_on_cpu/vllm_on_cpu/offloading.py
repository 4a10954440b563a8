"""A plain copy in place of the CUDA one, between vLLM's KV pool and its tier in host memory."""

import ctypes


class Copier:
    def __init__(self, cpu_tensors, layer_refs_per_group, gpu_to_cpu, **_):
        (refs,) = layer_refs_per_group
        self._tensors, self._is_store, self._finished = [cpu_tensors[ref.tensor_idx] for ref in refs], gpu_to_cpu, []

    def transfer_async(self, job_id, device_ptrs, host_spec):
        from vllm.v1.kv_offload.base import TransferResult

        on_host = [tensor[int(index)].data_ptr() for tensor in self._tensors for index in host_spec.block_ids]
        for host, pool, size in zip(on_host, device_ptrs.ptrs.tolist(), device_ptrs.sizes.tolist(), strict=True):
            ctypes.memmove(*((host, pool) if self._is_store else (pool, host)), size)
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Every copy is over as soon as it is asked for."""

    def shutdown(self):
        self._tensors = []


def install():
    from vllm.platforms import current_platform
    from vllm.v1.kv_offload.cpu import gpu_worker, spec

    def get_worker(self, kv_caches):  # vLLM's own refuses any platform but a GPU
        self._worker = self._worker or self.create_worker(kv_caches)
        return self._worker

    if current_platform.is_cpu():
        gpu_worker.SingleDirectionOffloadingHandler, spec.CPUOffloadingSpec.get_worker = Copier, get_worker
