"""The sddm-fast command."""

from sddm_fast.command import application
from sddm_fast.doctor import doctor
from sddm_fast.evaluate import evaluate
from sddm_fast.export import export
from sddm_fast.sample import sample
from sddm_fast.simulate import simulate
from sddm_fast.train import train

main = application(sample, train, evaluate, simulate, export, doctor)

if __name__ == "__main__":
    main()
