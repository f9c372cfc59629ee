// Draws each figure when it comes near the screen, so that the page opens at once.
(() => {
  const style = getComputedStyle(document.body);
  const [muted, rule] = ["--muted", "--rule"].map((name) => style.getPropertyValue(name));

  function layout(figure, chart) {
    const hero = figure.classList.contains("hero");
    const axis = { gridcolor: rule, zerolinecolor: rule, automargin: true, ticklabelstandoff: 6 };
    const title = (text) => ({ text, standoff: 10, font: { size: hero ? 14 : 11 } });
    const episodes = Math.max(0, ...chart.traces.map((trace) => trace.x.length));
    const beside = hero && figure.clientWidth > 760;
    return {
      font: { family: style.fontFamily, size: hero ? 14 : 11, color: muted },
      margin: { l: 8, r: 8, t: 12, b: 8 },
      xaxis: {
        ...axis,
        title: title(chart.x),
        showgrid: false,
        zeroline: false,
        ...(hero && { dtick: Math.ceil(episodes / 20) }),
      },
      yaxis: {
        ...axis,
        exponentformat: "e",
        minexponent: 4,
        hoverformat: ".4~g",
        ...(hero && { title: title("mean score") }),
      },
      showlegend: !figure.closest(".shared-legend"),
      legend: {
        tracegroupgap: 2,
        ...(beside ? { x: 1.02, y: 0.5 } : { orientation: "h", y: 1.02, yanchor: "bottom" }),
      },
      hovermode: "x unified",
      hoverlabel: { namelength: -1, bordercolor: rule },
    };
  }

  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { target: figure } of entries.filter((entry) => entry.isIntersecting)) {
        watcher.unobserve(figure);
        const chart = JSON.parse(figure.querySelector("script").textContent);
        Plotly.newPlot(figure.querySelector(".chart"), chart.traces, layout(figure, chart), {
          responsive: true,
          displaylogo: false,
          modeBarButtons: [["toImage", "resetScale2d"]],
        });
      }
    },
    { rootMargin: "400px" },
  );
  document.querySelectorAll("figure").forEach((figure) => watcher.observe(figure));
})();
