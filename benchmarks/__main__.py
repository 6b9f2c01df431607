"""``python -m benchmarks [NAME ...]``: one benchmark after another, each in its own process."""

import subprocess
import sys

NAMES = ["exact", "hardware", "tree", "scale", "estimators", "kfc", "cluster", "files", "safety"]
NAMES += ["accuracy", "projects", "reasons", "small", "first_use", "wide", "large", "resume"]

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(f"\n## {name}", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
