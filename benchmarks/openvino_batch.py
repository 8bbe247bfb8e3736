"""Answer a batch of prompts on OpenVINO GenAI. batches.py runs this in OpenVINO's environment.

The job comes as JSON on stdin. The replies' tokens and their seconds go to stdout.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai


def main() -> None:
    job = json.load(sys.stdin)
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, True  # in GB
    properties = {"INFERENCE_NUM_THREADS": job["threads"]}
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        job["folder"], scheduler, "CPU", properties
    )

    def answer(prompts: list[list[int]], limit: int) -> list[list[int]]:
        settings = openvino_genai.GenerationConfig(max_new_tokens=limit, ignore_eos=True)
        tensors = [openvino.Tensor(np.array([ids], np.int64)) for ids in prompts]
        results = pipeline.generate(tensors, [settings] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    answer([ids[::-1] for ids in job["prompts"][:4]], 4)  # a warm-up that caches no prefix of use
    started = time.perf_counter()
    replies = answer(job["prompts"], job["limit"])
    json.dump([replies, time.perf_counter() - started], sys.stdout)


if __name__ == "__main__":
    main()
