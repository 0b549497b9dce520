# This lab's policy. The coordinator cannot change it. A running lab follows changes at once.
format: 1
name: "Test"

data:
  # Class folders, or a CSV manifest.
  root: "/srv/smears"
  manifest: null
  # This lab's class names, as the study calls them. Example: {sick: Parasitized, blurred: ignore}
  class_map: null
  # Which folder level names the class, where that is not clear.
  class_level: null
  # A regular expression that finds the patient's id in a file name. NIH and C-NMC names need none.
  patient_pattern: null
  validation_share: 0.1
  test_share: 0.2

# auto, cpu or cuda
device: auto

policy:
  # Refuse every study without differential privacy (DP)? Such a study puts no bound on what its
  # model may reveal about a patient.
  require_dp: true
  # patient, or image to also accept the much weaker protection of single images.
  unit: patient
  # What all private studies together may ever spend on one patient.
  cap_epsilon: 10
  cap_delta: 1.0e-4

  # Does a person approve each study, with `fedsmear lab approve`?
  approval: true
  # What may be asked, and with which timm models. A * matches anything.
  tasks: [train, evaluate]
  models: ["*"]

  # Sums are masked, and hold at least this many labs. With 2, the other lab can work out our part.
  secure_sums: true
  min_cohort: 3
  # May the coordinator see this lab's own size, its own scores and its per-image probabilities?
  answers_alone: false

  # Larger messages are refused.
  max_message_mb: 2000
