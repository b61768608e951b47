PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
RUN := $(BIN)/python -m patchsweep
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile

STUDIES := scale-from scale-up-to rotation joint location transparency obtrusiveness \
	saliuitl saliuitl-shift saliuitl-translucent baselines baselines-cost
ON_DETECTORS := hiding saliuitl-boxes saliuitl-adaptive baselines-boxes baselines-boxes-cost baselines-adaptive
ON_CIFAR := saliuitl-cifar10 baselines-cifar10
images = $(if $(2),data=$(1) "data.root=$(2)")
IMAGES = $(or $(call images,imagenet,$(IMAGENET)),$(call images,folder,$(DATA)))
SCENES = $(or $(call images,inria,$(INRIA)),$(call images,voc,$(VOC)),$(call images,folder,$(DATA)))

.PHONY: help setup demo test-quick test test-all lint bench scale scale-small $(STUDIES) $(STUDIES:=-small) \
	$(ON_CIFAR) $(ON_CIFAR:=-small) reproduce reproduce-small $(ON_DETECTORS) $(ON_DETECTORS:=-small)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-21s %s\n", $$1, $$2}' $(MAKEFILE_LIST)
	@echo
	@echo "A study needs IMAGENET=folder or DATA=folder, and has the paper's size: ResNet-50 and 512 test images."
	@echo "Add -small to its name for a size that two cores manage (make rotation-small); that needs no images."
	@echo "A study on a detector needs CFG=model.cfg WEIGHTS=model.weights and INRIA=, VOC= or DATA=, at either size."
	@echo "ARGS adds overrides, as in: make rotation DATA=my/images ARGS='victim.name=resnet34'"

setup: .venv/installed ## Build the environment in .venv

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

.venv/bench-installed: .venv/installed
	$(BIN)/python -m pip install --editable '.[dev,bench]'
	touch $@

demo: setup ## Train three patches and draw the grid of training range by test angle
	$(RUN) -m transform.rotation_max=0,36,72 $(ARGS)

test-quick: setup ## Run the tests that run no whole command or evaluation
	$(PYTEST) -m "not (command or slow or cluster or download)"

test: setup ## Run all but the experiments' sweeps and the tests that need a cluster or a download
	$(PYTEST) -m "not (slow or cluster or download)"

test-all: test ## Also run those
	$(BIN)/python -m pytest -m "slow or cluster or download"

lint: setup ## Run ruff on all code and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench-installed ## Run the benchmarks on the photographs in DATA=folder
	$(if $(DATA),,$(error Give a folder of at least 1,000 photographs, as in: make bench DATA=path/to/images))
	$(BIN)/python -m benchmarks.demo
	$(BIN)/python -m benchmarks.screening "$(DATA)"
	$(BIN)/python -m benchmarks.step
	$(if $(VOC),$(BIN)/python -m benchmarks.adapters "$(VOC)")
	$(BIN)/python -m benchmarks.success "$(DATA)"
	$(BIN)/python -m benchmarks.versus_art "$(DATA)"
	$(BIN)/python -m benchmarks.convergence "$(DATA)"
	$(BIN)/python -m benchmarks.black_box "$(DATA)"
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.folders
	$(BIN)/python -m benchmarks.saliuitl "$(DATA)"
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.kills
	$(BIN)/python -m benchmarks.gpu "$(DATA)"

scale: scale-from scale-up-to ## Figure 3, both variants
scale-small: scale-from-small scale-up-to-small
scale-from: ## Figure 3: train on scales from s to 0.5
scale-up-to: ## Figure 3: train on scales from 0.05 to s
rotation: ## Figure 4: train on angles within a range, test around the circle
joint: ## Angle and scale together
location: ## Figure 8: train and test at the most salient, a random and the least salient place
transparency: ## Figures 5 to 7: translucent patches under the paper's schedule
obtrusiveness: ## Figures 6 and 7 as a curve: translucent patches at several budgets
saliuitl: ## Saliuitl's Table 1, ImageNet rows: one, two and four patches, and a triangle
saliuitl-shift: ## Saliuitl across rotation and scale
saliuitl-translucent: ## Saliuitl against translucent patches as they fade
saliuitl-cifar10: ## Table 1, CIFAR-10 rows, after fine-tuning the victim; downloads the images, or reads CIFAR=folder
hiding: ## On a detector: the person-hiding patch across rotation and scale
saliuitl-boxes: ## On a detector: Tables 1 and 2, with one and two patches, a triangle, and one on each object
saliuitl-adaptive: ## On a detector: Figure 4(b), the attacker who knows Saliuitl
baselines: ## Every defense on the same attacks: Table 1's ImageNet rows, and the trade-off curves
baselines-cifar10: ## Every defense: Table 1's CIFAR-10 rows
baselines-cost: ## Figure 4(a): each defense's cost for one image
baselines-boxes: ## On a detector, every defense: Tables 1 and 2, and the trade-off curves
baselines-boxes-cost: ## On a detector: Figure 4(a)
baselines-adaptive: ## On a detector: Figure 4(c), the baselines under the patch that evades Saliuitl
reproduce: ## Every target above, each into a folder of outputs/reproduce; needs the inputs of all

$(STUDIES): setup
	$(if $(IMAGES),,$(error The paper's size needs images: add IMAGENET=folder or DATA=folder, or run make $@-small))
	$(RUN) experiment=$(subst -,_,$@) $(IMAGES) $(ARGS)

$(STUDIES:=-small): setup
	$(RUN) experiment=$(subst -,_,$@) $(IMAGES) $(ARGS)

$(ON_DETECTORS) $(ON_DETECTORS:=-small): setup
	$(if $(and $(CFG),$(WEIGHTS),$(SCENES)),,$(error Add CFG=model.cfg WEIGHTS=model.weights, and INRIA=, VOC= or DATA=folder))
	$(RUN) experiment=$(subst -,_,$@) "victim.cfg=$(CFG)" "victim.checkpoint=$(WEIGHTS)" $(SCENES) $(ARGS)

CIFAR_IMAGES = data=cifar10 $(if $(CIFAR),"data.root=$(CIFAR)")
CIFAR_VICTIM = task=finetune victim=resnet50 victim.input_size=192 victim.crop_pct=1 finetune.mode=full
$(ON_CIFAR): CIFAR_VICTIM += data.max_images=50000
$(ON_CIFAR:=-small): CIFAR_VICTIM += data.max_images=2000 finetune.epochs=1 trainer.precision=auto

$(ON_CIFAR) $(ON_CIFAR:=-small): setup
	$(RUN) $(CIFAR_VICTIM) $(CIFAR_IMAGES) hydra.run.dir=outputs/$@-victim
	$(RUN) experiment=$(subst -,_,$@) $(CIFAR_IMAGES) victim.checkpoint=outputs/$@-victim/victim.safetensors $(ARGS)

# On a detector, the tables are made once for each of INRIA= and VOC= that is given, or else for DATA=.
SETS = $(or $(strip $(if $(INRIA),inria) $(if $(VOC),voc)),folder)
TABLES := saliuitl-boxes baselines-boxes baselines-boxes-cost
study = $(MAKE) $(1)$(findstring -small,$@) $(3) ARGS='hydra.run.dir=outputs/$@/$(1)$(2) $(subst ','\'',$(ARGS))' || failed="$$failed $(1)$(2)";

# One study's failure leaves the others to run.
reproduce reproduce-small: setup
	$(if $(or $(IMAGES),$(findstring -small,$@)),,$(error Add IMAGENET=folder or DATA=folder, or run make $@-small))
	$(if $(and $(CFG),$(WEIGHTS),$(SCENES)),,$(error Add CFG=model.cfg WEIGHTS=model.weights, and INRIA=, VOC= or DATA=folder))
	+@failed=; \
	$(foreach name,$(STUDIES) $(ON_CIFAR) $(filter-out $(TABLES),$(ON_DETECTORS)),$(call study,$(name))) \
	$(foreach set,$(SETS),$(foreach name,$(TABLES),$(call study,$(name),-$(set),$(if $(filter voc,$(set)),INRIA=)))) \
	test -z "$$failed" || { echo "These failed:$$failed" >&2; exit 1; }
