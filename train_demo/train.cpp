// The training loop.
#include "train_demo/train.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/saving/recorder.hpp"
#include "train_demo/stop_signals.hpp"

namespace train {
namespace {

// Reading the loss waits for the GPU, so it is done rarely enough to cost nothing.
constexpr std::int64_t kGpuStepsBetweenLooks = 20;

// Hundreds of times the loss of guessing. Weights that give it overflow soon after, at any learning rate.
constexpr double kExplodedLoss = 1000;

class Run {
 public:
  Run(const Device& device, TrainingJob& job, Ranks& ranks, Console& console)
      : device_(device),
        job_(job),
        options_(job.options),
        ranks_(ranks),
        console_(console),
        batching_(batch_options(options_, ranks.place())),
        images_per_step_(std::int64_t{options_.recipe.batch} * ranks.place().ranks),
        steps_per_epoch_(count_of(job.data.training) / images_per_step_),
        schedule_{.peak = options_.recipe.learning_rate,
                  .steps = options_.recipe.epochs * steps_per_epoch_,
                  .kind = options_.schedule,
                  .rise = options_.warm_up},
        total_steps_(std::min(schedule_.steps, options_.max_steps)),
        skipped_(console),
        reducer_(ranks.make_reducer(device)),
        batches_(make_training_batches(device, job.data, batching_, ranks.place(), skipped_)),
        trainer_(make_trainer()),
        logged_(trainer_.state()) {
    console.say(text("Planned in ", fixed(since_start_.seconds(), 1), " s."));
    if (options_.explain) console.say(text(trainer_.plan().report()));
    result_.state = at_last_save_ = logged_;
  }

  TrainingResult run() {
    if (!options_.out.empty()) catch_stop_signals();
    try {
      if (job_.folder) start_recording();
      if (result_.state.step >= total_steps_) finish_again();
      while (result_.state.step < total_steps_ && !result_.interrupted) train_epoch();
      if (options_.profile && trainer_.counts().finished > 0) result_.profile = trainer_.profile();
      result_.skipped_images = skipped_.count(ranks_);
    } catch (const twinfuse::Error& error) {
      result_.failure = error.what();
      // After other errors the device may be past answering.
      if (error.code() == twinfuse::ErrorCode::kMismatch) log_mismatch();
    } catch (const std::exception& error) {
      result_.failure = error.what();
    }
    if (recorder_ && !result_.failure.empty()) recorder_->draw();
    result_.counts = trainer_.counts();
    return result_;
  }

 private:
  Trainer make_trainer() {
    const ImageShape& shape = job_.data.shape;
    const int ranks = ranks_.place().ranks;
    const twinfuse::DType dtype = options_.dtype_on(device_.context);
    console_.say(text("Data: ", job_.data.description, "."));
    console_.say(text("Classes: ", listed(job_.data.classes), "."));
    console_.say(text("Training ", options_.model.name, " in ", to_string(dtype), " on ",
                      count_of(job_.data.training), " images of ", shape.height, "x", shape.width,
                      " pixels in ", job_.data.classes.size(), " classes: ", total_steps_, " steps at batch ",
                      options_.recipe.batch, ranks > 1 ? text(" on each of ", ranks, " ranks.") : "."));
    console_.say("Planning: each op's plans are verified first, which can take minutes.");
    return Trainer(
        device_,
        job_.architecture.network().with_mode(options_.freeze_bn ? twinfuse::Mode::kFrozen
                                                                 : twinfuse::Mode::kTrain),
        {.input = {.n = options_.recipe.batch, .h = shape.height, .w = shape.width, .dtype = dtype},
         .schedule = schedule_,
         .decay = {static_cast<float>(options_.weight_decay), options_.spare_norms_and_biases},
         .label_smoothing = static_cast<float>(options_.label_smoothing),
         .training = batches_->feed(),
         .test = job_.architecture.normalization,
         .overlap = options_.overlap,
         .resumed = job_.resumed,
         .reducer = reducer_.get(),
         .ranks = ranks,
         .synchronize_bn = options_.sync_bn,
         .on_any_rank = [this](bool own) { return on_any_rank(own); }},
        {.seed = options_.seed, .model = job_.architecture.model, .given = std::move(job_.tensors)});
  }

  // A new run saves at once, so that --resume knows the flags however soon it is killed. Only when that has
  // worked does it remove what an earlier run left.
  void start_recording() {
    if (!job_.resumed) {
      write_saved_model(options_.out / kCheckpointName, job_.architecture,
                        trainer_.parameters().to_tensors(device_), progress());
      job_.folder->clear_results();
    }
    recorder_.emplace(options_.out, job_.architecture, logged_.step);
  }

  // From wherever in an epoch the run stands.
  void train_epoch() {
    const StepState before = result_.state;
    const std::int64_t epoch = before.step / steps_per_epoch_, begin = epoch * steps_per_epoch_;
    const std::int64_t end = std::min(begin + steps_per_epoch_, total_steps_);
    const std::string title = text("Epoch ", epoch + 1, "/", options_.recipe.epochs);
    const Stopwatch stopwatch;
    stepping_ = {};

    for (std::int64_t step = before.step + 1; step <= end; ++step) {
      batches_->prepare(step - 1);
      trainer_.step();
      const bool log_due = step % options_.log_every == 0 || device_.context.check_due(step - 1);
      const bool save_due = options_.save_every > 0 && step % options_.save_every == 0;
      const bool look_due = step == end || !device_.context.on_gpu() || step % kGpuStepsBetweenLooks == 0;
      if (!must_stop() && !log_due && !save_due && !look_due) continue;
      look();
      console_.progress(title, step - begin, end - begin,
                        text("loss ", fixed(result_.state.loss, 3), ", ", fixed(result_.images_per_second, 0),
                             " images/s"));
      if (step == end) break;
      if (log_due || result_.interrupted) log();
      if (save_due || result_.interrupted || (recorder_ && recorder_->is_overdue()))
        save(result_.interrupted);
      if (result_.interrupted) return;
      stepping_ = {};
    }

    std::optional<Score> score;
    try {
      score = test();
    } catch (const std::exception&) {
      log();
      save(false);
      throw;
    }
    log(score);
    save(end == total_steps_ || result_.interrupted, score);
    if (!score) return;
    const double mean_loss =
        (result_.state.loss_sum - before.loss_sum) / static_cast<double>(end - before.step);
    console_.say(text(title, ": mean loss ", fixed(mean_loss, 4), ", test accuracy ",
                      score->describe(job_.data.classes.size()), ", ", fixed(stopwatch.seconds(), 1), " s"));
  }

  // The run may have been killed between its last checkpoint and its model.
  void finish_again() {
    console_.say(text("The run has no steps left. More ",
                      result_.state.step < schedule_.steps ? "--max-steps" : "--epochs",
                      " would extend it."));
    test();
    save(true);
  }

  bool on_any_rank(bool own) { return ranks_.sum(own ? 1 : 0) > 0; }

  // All ranks ask at the same points, and so stop at the same one.
  bool must_stop() { return result_.interrupted = on_any_rank(stop_was_asked()); }

  // Waits for the queued steps.
  void look() {
    result_.state = trainer_.state();
    training_seconds_ += stepping_.seconds();
    result_.images_per_second =
        static_cast<double>(trainer_.counts().finished * images_per_step_) / training_seconds_;
    require_not_diverged(result_.state);
  }

  // Nothing if a signal cuts it short.
  std::optional<Score> test() {
    // Each rank has running statistics of its own, and the first rank's are those that are saved.
    const twinfuse::BufferView statistics = trainer_.parameters().statistics();
    const std::vector<char> own =
        device_.read<char>(statistics.data, ranks_.is_first() ? statistics.bytes : 0);
    const std::string first = ranks_.gather({own.begin(), own.end()}).front();
    device_.write<char>(statistics.data, {first.begin(), first.end()});

    const auto logits_of = [this](const Images& images) { return trainer_.logits(images); };
    const Score score = score_split(job_.data.test, job_.data.shape, batching_, ranks_, skipped_, logits_of);
    if (must_stop()) return std::nullopt;
    static_cast<void>(score.accuracy());  // Refuses a test of no images.
    return result_.test = score;
  }

  void log(const std::optional<Score>& score = std::nullopt) {
    if (!recorder_) return;
    const StepState& state = result_.state;
    recorder_->log(
        {.step = state.step,
         .epoch = static_cast<double>(state.step) / static_cast<double>(steps_per_epoch_),
         .loss = (state.loss_sum - logged_.loss_sum) / static_cast<double>(state.step - logged_.step),
         .learning_rate = schedule_.at(state.step - 1),
         .loss_scale = state.loss_scale,
         .images_per_second = result_.images_per_second,
         .test_accuracy = score ? std::optional(score->accuracy()) : std::nullopt,
         .test_top5_accuracy = score ? std::optional(score->top_accuracy()) : std::nullopt,
         .test_loss = score ? std::optional(score->loss()) : std::nullopt,
         .distance = device_.context.take_check_distance()});
    logged_ = state;
  }

  // The step that a check stopped has no loss.
  void log_mismatch() {
    result_.state = trainer_.state();
    if (!recorder_) return;
    const std::int64_t step = result_.state.step + 1;
    recorder_->log({.step = step,
                    .epoch = static_cast<double>(step) / static_cast<double>(steps_per_epoch_),
                    .loss = NAN,
                    .learning_rate = result_.state.learning_rate,
                    .loss_scale = result_.state.loss_scale,
                    .images_per_second = result_.images_per_second,
                    .distance = device_.context.take_check_distance()});
  }

  Progress progress() const {
    Progress progress{options_.kept, images_per_step_, job_.data.fingerprint, result_.state};
    if (trainer_.plan().dtype() != twinfuse::DType::kF16) progress.state.loss_scale = 0;
    return progress;
  }

  // Never replaces a checkpoint with a state that training cannot go on from. A running variance or a weight
  // can overflow while the loss is still finite.
  void save(bool last, const std::optional<Score>& score = std::nullopt) {
    if (!recorder_) return;
    const auto diverged = [this](const std::string& sign) {
      fail("Training diverged: ", sign, " after step ", result_.state.step,
           ". The last checkpoint is kept; --resume with a lower --lr may help.");
    };
    Tensors tensors = trainer_.parameters().to_tensors(device_);
    if (const std::string name = first_non_finite(tensors); !name.empty()) diverged(name + " is not finite");
    if (const std::optional<double> loss = exploded_loss(score, last)) {
      const std::string sign = text("the loss has exploded, and is ", *loss);
      if (last) diverged(sign);
      console_.say(text("Step ", result_.state.step, " is not saved, since ", sign, "."));
      return;
    }
    recorder_->save(std::move(tensors), progress(), last);
  }

  // One batch's loss can be small by chance, so the mean counts too. A bad test alone may come from stale
  // running statistics, and so does not fail a run. After an explosion the loss also falls if most units have
  // died, so the run has recovered only when it beats guessing.
  std::optional<double> exploded_loss(const std::optional<Score>& score, bool last) {
    const StepState now = result_.state, before = std::exchange(at_last_save_, now);
    const double mean = (now.loss_sum - before.loss_sum) /
                        static_cast<double>(std::max<std::int64_t>(now.step - before.step, 1));
    has_exploded_ = has_exploded_ || std::max<double>(now.loss, mean) > kExplodedLoss;
    const double tested = !score ? mean : std::isnan(score->loss()) ? HUGE_VAL : score->loss();
    const double worst = std::max<double>(now.loss, last ? std::min(mean, tested) : tested);
    const double guessing = std::log(static_cast<double>(job_.data.classes.size()));
    if (worst > (has_exploded_ ? guessing : kExplodedLoss)) return worst;
    has_exploded_ = false;
    return std::nullopt;
  }

  Stopwatch since_start_;
  const Device& device_;
  TrainingJob& job_;
  const Options& options_;
  Ranks& ranks_;
  Console& console_;
  BatchOptions batching_;
  std::int64_t images_per_step_;
  std::int64_t steps_per_epoch_;
  Schedule schedule_;
  std::int64_t total_steps_;
  SkippedImages skipped_;
  std::unique_ptr<Reducer> reducer_;  // Before the trainer, whose graph has to go first.
  std::unique_ptr<TrainingBatches> batches_;
  Trainer trainer_;
  std::optional<Recorder> recorder_;
  TrainingResult result_;
  StepState logged_;
  StepState at_last_save_;  // Whether that was written or not.
  Stopwatch stepping_;
  double training_seconds_ = 0;
  bool has_exploded_ = false;
};

}  // namespace

TrainingResult run_training(const Device& device, TrainingJob& job, Ranks& ranks, Console& console) {
  return Run(device, job, ranks, console).run();
}

}  // namespace train
